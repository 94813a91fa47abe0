"""A setting, or the way that the step is written, makes the same work take much longer.

The results are right and the work may all be on the GPU, so nothing else points to it.

- `eager`: `run_eagerly=True` or `run_functions_eagerly`; on JAX also `jit_compile=False` or
  `jax_disable_jit`. Turn it off after debugging.
- `anomaly-detection`: `detect_anomaly`, for the fit or as a block in the step. The same.
- `launch-blocking`: `CUDA_LAUNCH_BLOCKING=1`. The same.
- `no-cudnn-rnn`: an LSTM or GRU (on JAX, an LSTM) with recurrent dropout, another activation, no
  bias, `unroll` or `reset_after=False`. It still runs on the GPU. Change the named argument, which
  changes the model.
- `per-sample-loop`: a line takes the batch apart sample by sample, and the GPU idles in the step.
  Use batched ops, or `torch.vmap`.
- `float64`: the GPU is at least 80% busy, mostly in float64, on a card that is slow at it. Use
  float32.
- `precision` (info): it is at least 80% busy with float32 matrix products, on a card with tensor
  cores. Use mixed precision.

```python
# Before
scores = torch.stack([self.head(sample) for sample in batch])
# After
scores = self.head(batch)
```
"""

from collections.abc import Iterator, Sequence

from ..analysis.idle_time import severity
from ..analysis.ignoring import is_ignored_at
from ..analysis.run import Run
from ..records.base import Site
from ..records.findings import Finding, at
from ..records.setup import SlowSetting
from ..records.thresholds import LIMITS
from .core.context import Candidate, Context
from .core.rule import Check, Rule, Stage
from .core.settling import Progress, if_warning, when_cost_is_clear

CODE = "slow-path"
# Under a teraflop a second, matrix products are not what a GPU with tensor cores waits for.
MIN_MATMUL_FLOPS = 1e12
# GPUs whose float64 runs at half the speed of float32. The others run it at 1/32 or less.
FAST_AT_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}

# By cause: what the setting does.
DEBUG_MODES = {
    "eager": "runs the step op by op from Python",
    "anomaly-detection": "checks every gradient for NaN, which waits for the GPU",
    "launch-blocking": "makes the host wait for every kernel",
}


def check_settings(context: Context) -> Iterator[Candidate]:
    """Find the slow settings. Their cost is all the idle time inside the step."""
    run = context.run
    timing = context.timing
    is_measured = timing.judged and timing.idle_share is not None
    cost = timing.share(timing.step_idle_s) if is_measured else None
    found = [
        _debug_mode(slow.cause, f"{slow.setting} {DEBUG_MODES[slow.cause]}.", cost)
        for slow in run.settings.slow
        if slow.cause in DEBUG_MODES
    ]
    trace = run.traces.get("train")
    if not found and trace and trace.anomaly and not is_ignored_at(CODE, trace.anomaly):
        message = "A detect_anomaly block records a Python traceback for every op in it."
        found.append(_debug_mode("anomaly-detection", message, cost, trace.anomaly))
    if rnns := [slow for slow in run.settings.slow if slow.cause == "no-cudnn-rnn"]:
        found.append(_no_cudnn(run, rnns, None if found else cost))
    for finding in found:
        yield Candidate(finding, explains_whole_step=finding.severity == "warning")


def _debug_mode(cause: str, message: str, cost: float | None, site: Site | None = None) -> Finding:
    return Finding(
        code=CODE,
        cause=cause,
        severity="warning",
        message=message,
        advice="Keep it for debugging, and turn it off to train.",
        cost=cost,
        **at(site),
    )


def _no_cudnn(run: Run, rnns: Sequence[SlowSetting], cost: float | None) -> Finding:
    first, *rest = rnns
    others = f" So do {', '.join(str(rnn.layer) for rnn in rest[:3])}." if rest else ""
    # A run that ended before its cost was measured still has the slow path.
    never_measured = cost is None and run.on_gpu and run.end is not None
    return Finding(
        code=CODE,
        cause="no-cudnn-rnn",
        severity="warning" if never_measured or (cost or 0) >= LIMITS.warn_cost else "info",
        message=f"With {first.setting}, {first.layer} cannot use cuDNN's fused kernel, and "
        f"launches many small GPU kernels for each time step.{others}",
        advice="Remove that argument if you can. That changes the model, so check its accuracy.",
        layer=first.layer,
        cost=cost,
    )


def check_precision(context: Context) -> Iterator[Finding]:
    """Find slow arithmetic, which matters only when the GPU is the limit."""
    run = context.run
    timing = context.timing
    capability = next((gpu.capability for gpu in run.gpus if gpu.capability), None)
    is_limit = timing.idle_share is not None and 1 - timing.idle_share >= LIMITS.gpu_bound_util
    if not (is_limit and capability and run.placement):
        return
    trace = run.traces.get("train")
    float64_weights = 2 * run.placement.float64_bytes > run.placement.gpu_bytes
    float64_ops = trace is not None and 2 * trace.float64_ops > trace.gpu_ops
    flops = trace.float32_matmul_flops / (timing.steady.step_s or 1) if trace else 0
    if (float64_weights or float64_ops) and capability not in FAST_AT_FLOAT64:
        yield Finding(
            code=CODE,
            cause="float64",
            severity="warning",
            message="The GPU is the limit, and it computes in float64, which this card does at "
            "1/32 of its float32 speed or less.",
            advice="Convert the data and the model to float32, unless you need the precision.",
        )
    elif flops >= MIN_MATMUL_FLOPS and capability >= (7, 0):
        dtype = "bf16" if capability >= (8, 0) else "float16"
        yield Finding(
            code=CODE,
            cause="precision",
            severity="info",
            message="the matrix products are in float32, which leaves the tensor cores unused",
            advice=f"Try {dtype} mixed precision, and check the model's accuracy.",
        )


def check_per_sample_loop(context: Context) -> Iterator[Candidate]:
    """Find a Python loop over the batch's samples, where no setting explains the idle time."""
    run = context.run
    if not run.on_gpu or any(candidate.explains_whole_step for candidate in context.candidates):
        return
    trace = run.traces.get("train")
    site = trace.per_sample_loop if trace else None
    cost = context.timing.share(context.timing.avoidable_step_idle_s)
    if not site or not (level := severity(cost)) or is_ignored_at(CODE, site):
        return
    finding = Finding(
        code=CODE,
        cause="per-sample-loop",
        severity=level,
        message="This takes the batch apart, and launches tiny kernels for one sample at a time.",
        advice="Apply the ops to the whole batch at once, or use torch.vmap.",
        cost=cost,
        **at(site),
    )
    yield Candidate(finding, explains_whole_step=True)


def _is_settled(finding: Finding, progress: Progress) -> bool:
    if finding.cause in ("per-sample-loop", "no-cudnn-rnn"):  # warnings only by their cost
        return when_cost_is_clear(finding, progress)
    return if_warning(finding, progress)


RULE = Rule(
    code=CODE,
    causes=(*DEBUG_MODES, "no-cudnn-rnn", "per-sample-loop", "float64", "precision"),
    checks=(
        Check(check_settings, Stage.SETTINGS, "the rule about slow settings"),
        Check(check_precision, Stage.TIME, "the rule about precision"),
        Check(check_per_sample_loop, Stage.TIME, "the rule about per-sample loops"),
    ),
    order=70,
    is_settled=_is_settled,
)
