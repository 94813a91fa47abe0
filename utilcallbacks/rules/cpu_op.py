"""A PyTorch, TensorFlow or JAX op runs on the CPU in the middle of a GPU step.

The finding names the op and your line, and includes the copies to the CPU and back.

## Why it matters

The GPU may have to wait for the op and for both copies. An op that is cheap today gets slower as
the data grows.

## How to fix it

Keep the op's inputs on the GPU. If the op has no GPU kernel, use an equivalent one, or move the
work into the input pipeline.

Before:

```python
u, s, vh = torch.linalg.svd(h.cpu())
```

After:

```python
u, s, vh = torch.linalg.svd(h)
```

Before, in Keras on TensorFlow:

```python
y = tf.numpy_function(np.tanh, [x], tf.float32)
```

After:

```python
y = keras.ops.tanh(x)
```

## When it is reported

An op that your code runs in every step is a warning, even if it costs nothing yet. Tiny ops, rare
ones and those inside a library are [rated by their cost](index.md#how-cpu-work-is-rated).

TensorFlow runs `preprocessing`, `text` and `int32` ops on the CPU by design, so they are warnings
only if they cost 10% of the training time. While they are cheap they are not reported, except for
your own arithmetic on large `int32` tensors, which is info.

Some ops in a graph cannot be timed, as with `steps_per_execution`. They are reported without a cost
once the GPU is idle inside the step for 40% of the run with no other explanation. That is a warning
if there is one such op and launching the step's kernels cannot account for the time. Otherwise it
is info.

## Causes

- `cpu-inputs`: a PyTorch op is given CPU tensors. If they were copied from the GPU, drop `.cpu()`.
  If they were created without a device, pass `device=x.device`. If they are a batch that has not
  moved yet, move it first, or do the work in the data loader.
- `pinned`: the op is inside a CPU scope, made by `tf.device`, `keras.device` or JAX's
  `compute_on("device_host")`. Remove the scope.
- `no-gpu-kernel`: the framework has no GPU kernel for the op or for its dtype, so moving the inputs
  does not help. Cast them, or use an equivalent op. On Apple and Intel GPUs, PyTorch
  [falls back to the CPU](../guide/cpu-ops.md#fallbacks-on-mps-and-xpu), and each such op is named.
- `host-callback`: the graph calls back into Python, through `py_function` or `numpy_function`, or
  JAX's `pure_callback`, `io_callback`, `debug.callback` or `debug.print`. Rewrite it with the
  framework's ops, move it to the input pipeline, or remove the debugging call. JAX's callbacks are
  also reported when there is no GPU, as info.
- `hybrid-kernel`: `linalg.eig` and `eigvals` accept GPU tensors, but do most of their work on the
  CPU. Use `eigh` for a symmetric matrix, use power iteration, or compute it less often.
- `preprocessing`: a TensorFlow model has text, lookup or feature layers, or string ops on its
  inputs. They are reported together. Move them into `dataset.map`, and `cache` the result.
- `text`: string or lookup ops run on what a TensorFlow model computes, as in a metric. Take them
  out of the step.
- `int32`: TensorFlow computes on large `int32` tensors in CPU memory, although it lists the ops as
  placed on the GPU. Cast to `float32` or `int64`.
- `offload` (info): FSDP, DeepSpeed, Accelerate or `save_on_cpu`
  [offloads tensors](../guide/hugging-face.md#offloading), as you asked. There is nothing to fix.
- No cause: the op is on the CPU, and none of these explains it. The finding then gives no fix.

## How to silence it

To keep one op on the CPU, put a comment on its line:

```python
u, s, vh = torch.linalg.svd(h.cpu())  # utilcallbacks: ignore[cpu-op]
```
"""

from collections.abc import Iterator

from ..analysis.op_groups import OpGroup
from ..analysis.run import Run
from ..records.findings import Finding, Severity, at
from ..records.ops import BY_DESIGN, HostWork
from ..records.thresholds import LIMITS
from ..records.units import duration, listed, size
from .core.context import Candidate, Context
from .core.rule import Check, Rule, Stage, Subject, Topic, by_place
from .core.settling import Progress, if_warning, when_cost_is_clear
from .shared.launching import exceeds_launching
from .shared.ops import (
    TENSOR_NOUNS,
    WRITTEN_TO_CPU_ADVICE,
    Wording,
    groups_of,
    how_often,
    stray_candidate,
    with_copies,
    work_candidates,
)
from .shared.untimed import has_untimed_input, unexplained_step_idle, untimed_work

CODE = "cpu-op"
MAX_NAMED_LAYERS = 12
# Under this share of the run, work is said to cost next to nothing.
NIL_COST = 0.01


def check(context: Context) -> Iterator[Candidate]:
    """Find the tensors that are offloaded on purpose, and the ops that ran on the CPU."""
    for group in groups_of(context, CODE):
        if strays := group.strays:
            amount = size(sum(stray.bytes for stray in strays))
            places = sorted({"disk" if stray.on_disk else "the CPU" for stray in strays})
            kinds = dict.fromkeys(TENSOR_NOUNS[stray.kind] for stray in strays)
            message = f"{amount} is offloaded to {listed(places)} on purpose: {listed([*kinds])}."
            layer = strays[0].layer if len(strays) == 1 else None
            yield stray_candidate(group, "offload", layer, Wording(message, None))
    yield from work_candidates(context, CODE, lambda group: _with_cost(group, context.run))


def check_untimed(context: Context) -> Iterator[Candidate]:
    """Name the graph's work that could not be timed, if the GPU idles much with no other cause."""
    run = context.run
    if run.engine.is_eager or not (run.on_gpu and context.timing.judged):
        return
    idle = unexplained_step_idle(context)
    if idle < LIMITS.small_steps_idle or any(c.explains_whole_step for c in context.candidates):
        return
    suspects = untimed_work(run)
    is_alone = len(suspects) == 1 and not has_untimed_input(context)
    is_clear = is_alone and exceeds_launching(context, idle * context.timing.wall_s)
    level: Severity = "warning" if is_clear else "info"
    reported = {work.key for group in context.op_groups for work in group.works}
    for seen in suspects:
        work = seen.work
        group = OpGroup(code=work.code, severity=level, cost=None, seen=[seen])
        if work.code != CODE or work.key in reported or group.is_ignored:
            continue
        message, advice = _describe(group, on_gpu=True)
        finding = Finding(
            code=CODE,
            cause=work.cause,
            severity=level,
            message=f"{message} It could not be timed, and the GPU is idle inside the step for "
            f"{idle:.0%} of the run.",
            advice=None if work.library else advice,
            layer=work.layer,
            op=work.op,
            **at(work.site),
        )
        yield Candidate(finding, works=group.works)


def _with_cost(group: OpGroup, run: Run) -> Wording:
    """Say so where a graph's work was timed and found to cost nothing."""
    message, advice = _describe(group, run.on_gpu)
    work = group.works[0]
    is_nil = group.cost is not None and group.cost < NIL_COST and not run.engine.is_eager
    if is_nil and work.seconds is not None and work.cause not in BY_DESIGN:
        microseconds = round(1e6 * work.seconds)
        time = f"{microseconds} microseconds" if 1 < microseconds < 1000 else duration(work.seconds)
        message += f" That takes {time} a step, which costs next to nothing at this size."
    return Wording(message, advice)


def _describe(group: OpGroup, on_gpu: bool) -> Wording:
    work = group.works[0]
    op = work.op or "An op"
    often = how_often(group) + with_copies(work.down_bytes, work.up_bytes)
    match work.cause:
        case "host-callback":
            return _describe_callback(work.op or "A callback", often, on_gpu, group.cost)
        case "no-gpu-kernel" if work.fell_back:
            return _describe_fallback(op, work, often)
        case "no-gpu-kernel" if work.detail:
            return Wording(
                f"{op} has no GPU kernel for {work.detail}, so it runs on the CPU {often}.",
                f"Cast its inputs from {work.detail} to a dtype that has one, such as float32.",
            )
        case "no-gpu-kernel":
            return Wording(
                f"{op} has no kernel for this GPU, so it runs on the CPU {often}.",
                "Use an equivalent op that has one. If it only prepares the inputs, do that in the "
                "input pipeline.",
            )
        case "preprocessing":
            return _describe_preprocessing(work, often)
        case "text":
            return Wording(
                f"{op} works on strings or a lookup table, on the CPU{_time(work)} {often}.",
                "Take it out of the training step: keep the numbers, and turn them into text in a "
                "callback once an epoch.",
            )
        case "int32":
            return Wording(
                f"TensorFlow computes int32 ops such as {op} on the CPU{_time(work)} {often}.",
                "Cast the inputs to float32 instead, or to int64 if they must stay exact.",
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


def _describe_fallback(op: str, work: HostWork, often: str) -> Wording:
    fact = f"has no kernel for this GPU, so torch runs it on the CPU {often}."
    newer = "A newer torch may have the kernel."
    if work.detail == "custom":
        return Wording(
            f"{op} is a custom op whose kernel computes on the CPU {often}.",
            "Give it a kernel that stays on the GPU, or use an equivalent op that has one.",
        )
    if work.detail == "backward":
        return Wording(
            f"{op}, in the backward pass, {fact}",
            "Use an equivalent forward op whose gradient has one, or detach its input if that "
            f"needs no gradient. {newer}",
        )
    if work.detail == "optimizer":
        return Wording(
            f"{op}, in the optimizer, {fact}",
            f"Use another optimizer, or settings that do without this op. {newer}",
        )
    if work.library:
        return Wording(
            f"{op} {fact}", f"Replace that part of {work.library}, or call it less often. {newer}"
        )
    return Wording(
        f"{op} {fact}",
        "Use an equivalent op that has one. If it only prepares the inputs, do that in the input "
        f"pipeline. {newer}",
    )


def _time(work: HostWork) -> str:
    return f" for {1000 * work.seconds:,.1f} ms" if work.seconds else ""


def _describe_preprocessing(work: HostWork, often: str) -> Wording:
    layers = ", ".join(work.layers[:MAX_NAMED_LAYERS])
    if len(work.layers) > MAX_NAMED_LAYERS:
        layers += f" and {len(work.layers) - MAX_NAMED_LAYERS} more layers"
    where = f" in {layers}" if layers else ""
    return Wording(
        f"Preprocessing{where} runs on the CPU{_time(work)} {often}.",
        "Move it out of the model into dataset.map(...), followed by .cache() so that it runs only "
        "once, and shuffle after that. If the data does not fit, give map "
        "num_parallel_calls=tf.data.AUTOTUNE and end with .prefetch(tf.data.AUTOTUNE).",
    )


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


def _describe_callback(op: str, often: str, on_gpu: bool, cost: float | None) -> Wording:
    effect = ", and the GPU waits for it." if (cost or 0) >= NIL_COST else "."
    if not on_gpu:
        effect = "; on a GPU it would stall the step."
    message = f"{op} calls back into Python {often}{effect}"
    if op.startswith("debug"):
        return Wording(message, "Remove it once you have finished debugging.")
    if op == "io_callback":
        return Wording(message, "Return the values from the step, and do the I/O outside it.")
    ops = "jax.numpy" if op == "pure_callback" else "TensorFlow ops"
    advice = f"Rewrite it with keras.ops or {ops}, or move it to the input pipeline."
    return Wording(message, advice)


def _is_settled(finding: Finding, progress: Progress) -> bool:
    if finding.cause in BY_DESIGN:  # a warning only by its cost
        return when_cost_is_clear(finding, progress)
    is_being_timed = finding.cause == "host-callback" and finding.cost is None
    if is_being_timed and progress.steady_s < LIMITS.certain_after_s:
        return False  # so that the log can say what was measured
    return if_warning(finding, progress)


def _subject(finding: Finding) -> Subject:
    """Each op that has no kernel is a finding of its own, also on one line."""
    return (*by_place(finding), finding.op if finding.cause == "no-gpu-kernel" else None)


RULE = Rule(
    code=CODE,
    causes=(
        "cpu-inputs",
        "pinned",
        "no-gpu-kernel",
        "host-callback",
        "hybrid-kernel",
        *BY_DESIGN,
        "offload",
    ),
    is_settled=_is_settled,
    subject=_subject,
    checks=(
        Check(check, Stage.OPS),
        Check(check_untimed, Stage.REMAINDER, "the rule about untimed ops"),
    ),
    topic=Topic.PLACEMENT,
    order=30,
    makes_mixed=True,
)
