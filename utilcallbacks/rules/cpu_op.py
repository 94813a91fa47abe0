"""An op of the framework computes on the CPU.

The GPU waits while the op runs, and while its data is copied down and back. Those copies are part
of the finding.

- `cpu-inputs`: a torch op on tensors that were copied down, were created with no `device`, or are
  a batch not yet moved. In that order: drop `.cpu()`; pass `device=x.device`; move the batch
  first, or do it in the loader.
- `pinned`: the op is under `tf.device`, `keras.device` or JAX's `compute_on("device_host")`.
  Remove the scope.
- `no-gpu-kernel`: the build has no GPU kernel for the op or its dtype, or torch announced an MPS
  or XPU fallback. Cast, or use an equivalent op. Moving it would not work.
- `host-callback`: `py_function` or `numpy_function`; JAX's `pure_callback`, `io_callback`,
  `debug.callback` or `debug.print`. JAX's are reported without a GPU too, as info. Rewrite it with
  the framework's ops, move it to the input pipeline, or remove the debugging call.
- `hybrid-kernel`: `linalg.eig` or `eigvals` on a GPU tensor, which does most of its work on the
  CPU. Use `eigh` or power iteration, or compute it less often.
- `offload` (info): FSDP's CPU offload, or `save_on_cpu`. There is no fix: it was asked for.

```python
# Before
u, s, v = torch.linalg.svd(h.cpu())
# After
u, s, v = torch.linalg.svd(h)
```
"""

from collections.abc import Iterator

from ..analysis.op_groups import OpGroup
from ..records.ops import HostWork
from ..records.units import size
from .core.context import Candidate, Context
from .core.rule import Check, Rule, Stage, Topic
from .shared.ops import (
    WRITTEN_TO_CPU_ADVICE,
    Wording,
    groups_of,
    how_often,
    stray_candidate,
    with_copies,
    work_candidates,
)

CODE = "cpu-op"


def check(context: Context) -> Iterator[Candidate]:
    """Find the tensors that are offloaded on purpose, and the ops that ran on the CPU."""
    for group in groups_of(context, CODE):
        if strays := group.strays:
            amount = size(sum(stray.bytes for stray in strays))
            message = f"{amount} is offloaded to the CPU on purpose, and copied up when needed."
            layer = strays[0].layer if len(strays) == 1 else None
            yield stray_candidate(group, "offload", layer, Wording(message, None))
    yield from work_candidates(context, CODE, lambda group: _describe(group, context.run.on_gpu))


def _describe(group: OpGroup, on_gpu: bool) -> Wording:
    work = group.works[0]
    op = work.op or "An op"
    often = how_often(group) + with_copies(work.down_bytes, work.up_bytes)
    match work.cause:
        case "host-callback":
            return _describe_callback(work.op or "A callback", often, on_gpu)
        case "no-gpu-kernel" if work.detail:
            return Wording(
                f"{op} has no GPU kernel for {work.detail}, so it runs on the CPU {often}.",
                f"Cast its inputs from {work.detail} to a dtype that has one, such as float32.",
            )
        case "no-gpu-kernel":
            return Wording(
                f"{op} has no kernel for this GPU, so it runs on the CPU {often}.",
                "Use an equivalent op that has one, or a newer version of the framework that adds "
                "it.",
            )
        case "pinned":
            return Wording(
                f"{op} is pinned to the CPU by a device scope, and runs there {often}.",
                "Remove the CPU device scope around it.",
            )
        case "hybrid-kernel":
            return Wording(
                f"{op} takes GPU tensors but does most of its work on the CPU, {how_often(group)}.",
                "Use eigh or eigvalsh if the matrix is symmetric, power iteration if one "
                "eigenvalue is enough, or compute it less often.",
            )
        case "offload":
            return Wording(f"Tensors are offloaded to the CPU on purpose {often}.", None)
    advice = _cpu_inputs_advice(work) if work.cause == "cpu-inputs" else None
    return Wording(f"{op} runs on the CPU {often}.", advice)


def _cpu_inputs_advice(work: HostWork) -> str:
    if work.detail == "written":
        return WRITTEN_TO_CPU_ADVICE
    if work.detail == "mixed":
        return (
            "Drop .cpu(), and create the tensors that it is used with on the input's device "
            "(device=x.device)."
        )
    if work.down_bytes:
        return "Drop .cpu(), or whatever moves its inputs there, so that it runs on the GPU."
    if work.detail == "batch":
        return "Move the batch to the GPU first, or do this in the loader's workers."
    return (
        "Create it on the input's device (device=x.device), or once as a buffer if it never "
        "changes."
    )


def _describe_callback(op: str, often: str, on_gpu: bool) -> Wording:
    effect = ", and the GPU waits for it." if on_gpu else "; on a GPU it would stall the step."
    message = f"{op} calls back into Python {often}{effect}"
    if op.startswith("debug"):
        return Wording(message, "Remove it once you have finished debugging.")
    if op == "io_callback":
        return Wording(message, "Return the values from the step, and do the I/O outside it.")
    ops = "jax.numpy" if op == "pure_callback" else "TensorFlow ops"
    advice = f"Rewrite it with keras.ops or {ops}, or move it to the input pipeline."
    return Wording(message, advice)


RULE = Rule(
    code=CODE,
    causes=("cpu-inputs", "pinned", "no-gpu-kernel", "host-callback", "hybrid-kernel", "offload"),
    checks=(Check(check, Stage.OPS),),
    topic=Topic.PLACEMENT,
    order=30,
    makes_mixed=True,
)
