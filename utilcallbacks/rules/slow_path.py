"""A setting, or the way that the step is written, makes the same work take much longer.

Typical cases are a debugging mode that was left on, and a Python loop that launches many tiny
kernels.

## Why it matters

The results are right and all the work may be on the GPU, so nothing else points to the problem.

## How to fix it

Turn debugging modes off, and replace loops with ops on the whole batch.

Before:

```python
scores = torch.stack([head(sample) for sample in batch])
```

After:

```python
scores = head(batch)
```

Before, in Keras:

```python
model.compile(optimizer="adam", loss="mse", run_eagerly=True)
```

After:

```python
model.compile(optimizer="adam", loss="mse")
```

## When it is reported

- A debugging mode that is on for the whole run is always a warning, and so is `float64`.
- A `detect_anomaly` block and `no-cudnn-rnn` are info if they were measured to cost less than 10%
  of the training time, and warnings otherwise.
- A loop, a hook or an optimizer is a warning if it costs 10%, and info from 5%. It has to repeat at
  least four times and launch 15% of the step's ops. Code that runs once a step has to launch half.

The cost of a loop, a hook or an optimizer comes from stack samples of its own code, plus its share
of the backward pass. In a compiled graph, it is its share of the step's idle time. A loop's cost
is a lower bound, because batched kernels also take less time on the GPU.

## Causes

- `eager`: Keras runs the step op by op, because of `run_eagerly=True` or `run_functions_eagerly`,
  or on JAX `jit_compile=False` or `jax_disable_jit`. Turn it off after debugging.
- `anomaly-detection`: `detect_anomaly` is on, for the run or in a block. Turn it off after
  debugging.
- `launch-blocking`: `CUDA_LAUNCH_BLOCKING=1` makes Python wait for every kernel. Unset it.
- `no-cudnn-rnn`: a Keras LSTM or GRU (on JAX, an LSTM) still runs on the GPU, but cannot use
  cuDNN's fused kernel. The reason is recurrent dropout, another activation, no bias, `unroll` or
  `reset_after=False`. Change the argument that the finding names, and check the model's accuracy.
- `per-sample-loop`: a line or a layer works through the batch one sample at a time. Use batched
  ops.
- `python-loop`: a loop over time steps, heads, boxes or weights launches small kernels in each
  iteration. Use batched ops, `nn.LSTM` or `nn.GRU`, or for weights `torch._foreach_*` and
  `clip_grad_norm_`. A loop that runs a different layer in each iteration is not reported.
- `unfused-optimizer`: the optimizer updates one weight, or one small parameter group, at a time.
  Pass `fused=True` or `foreach=True`, or merge the groups.
- `many-launches`: a hook launches many of the step's ops, or one layer or library call launches
  most of them. Run it less often, or compile it.
- `float64`: the GPU is at least 80% busy, a tenth or more of its arithmetic is in float64, and it
  is a model of GPU that is slow at that. Use float32.
- `precision` (info): the GPU is at least 80% busy, does a teraflop a second or more of float32
  matrix products, and has tensor cores. Try mixed precision.

## How to silence it

To keep one loop, put a comment on the line that the finding names:

```python
scores = [head(sample) for sample in batch]  # utilcallbacks: ignore[slow-path]
```
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ..analysis.ignoring import is_ignored_at
from ..analysis.platforms import platform_of
from ..analysis.run import Run
from ..records.base import Site
from ..records.findings import Finding, at
from ..records.setup import SlowSetting
from ..records.thresholds import LIMITS
from .core.context import Candidate, Context
from .core.rule import Check, Rule, Stage
from .core.settling import Progress, if_warning, when_cost_is_clear
from .shared.many_launches import LAUNCH_CAUSES, launch_candidates
from .shared.memory import half_precision

CODE = "slow-path"
# Under a teraflop a second, matrix products are not what a GPU with tensor cores waits for.
MIN_MATMUL_FLOPS = 1e12
# GPUs whose float64 runs at half the speed of float32. The others run it at 1/32 or less.
FAST_AT_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}
# At 1/32 of the speed, this share of the arithmetic takes three quarters of the time.
MIN_FLOAT64_WORK_SHARE = 0.1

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
    platform = platform_of(run)
    reads_cuda_variables = platform.name == "cuda"
    found = [
        _debug_mode(slow.cause, f"{slow.setting} {DEBUG_MODES[slow.cause]}.", cost)
        for slow in run.settings.slow
        if slow.cause in DEBUG_MODES and (slow.cause != "launch-blocking" or reads_cuda_variables)
    ]
    trace = run.traces.get("train")
    if not found and trace and trace.anomaly and not is_ignored_at(CODE, trace.anomaly):
        message = "A detect_anomaly block records a Python traceback for every op in it."
        block = _debug_mode("anomaly-detection", message, cost, trace.anomaly)
        # Around a few ops, it may be left in on purpose.
        is_cheap = cost is not None and cost < LIMITS.warn_cost
        found.append(replace(block, severity="info") if is_cheap else block)
    rnns = [slow for slow in run.settings.slow if slow.cause == "no-cudnn-rnn"]
    if rnns and platform.rnn_library:  # elsewhere the layer is as slow without the argument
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
    library = platform_of(run).rnn_library
    others = f" So do {', '.join(str(rnn.layer) for rnn in rest[:3])}." if rest else ""
    # A run that ended before its cost was measured still has the slow path.
    never_measured = cost is None and run.on_gpu and run.end is not None
    return Finding(
        code=CODE,
        cause="no-cudnn-rnn",
        severity="warning" if never_measured or (cost or 0) >= LIMITS.warn_cost else "info",
        message=f"With {first.setting}, {first.layer} cannot use {library}'s fused kernel, and "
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
    if trace and trace.float64_work_share is not None:
        in_float64 = trace.float64_work_share >= MIN_FLOAT64_WORK_SHARE
        how_much = f"{trace.float64_work_share:.0%} of its arithmetic is in"
    else:
        in_float64 = float64_weights or bool(trace and 2 * trace.float64_ops > trace.gpu_ops)
        how_much = "it computes in"
    site = trace.float64_site if trace and not float64_weights else None
    flops = trace.float32_matmul_flops / (timing.steady.step_s or 1) if trace else 0
    if in_float64 and capability not in FAST_AT_FLOAT64:
        advice = "Convert the data and the model to float32, unless you need the precision."
        if site:
            advice = (
                "Keep this line's tensors in float32, unless you need the precision. One float64 "
                "tensor, such as a state or data from NumPy, promotes all that it meets."
            )
        if not is_ignored_at(CODE, site):
            yield Finding(
                code=CODE,
                cause="float64",
                severity="warning",
                message=f"The GPU is the limit, and {how_much} float64, which this card does at "
                "1/32 of its float32 speed or less.",
                advice=advice,
                **at(site),
            )
    elif flops >= MIN_MATMUL_FLOPS and capability >= (7, 0):
        dtype = half_precision(run)
        option = context.run.framework.precision_options.get(dtype)
        how = f" ({option})" if option else ""
        yield Finding(
            code=CODE,
            cause="precision",
            severity="info",
            message="the matrix products are in float32, which leaves the tensor cores unused",
            advice=f"Try {dtype} mixed precision{how}, and check the model's accuracy.",
        )


def check_launches(context: Context) -> Iterator[Candidate]:
    """Find the places that launch many small kernels."""
    return launch_candidates(context, CODE)


def _is_settled(finding: Finding, progress: Progress) -> bool:
    is_block = finding.cause == "anomaly-detection" and finding.line is not None
    if is_block or finding.cause in (*LAUNCH_CAUSES, "no-cudnn-rnn"):  # warnings by their cost
        return when_cost_is_clear(finding, progress)
    return if_warning(finding, progress)


RULE = Rule(
    code=CODE,
    causes=(*DEBUG_MODES, "no-cudnn-rnn", *LAUNCH_CAUSES, "float64", "precision"),
    checks=(
        Check(check_settings, Stage.SETTINGS, "the rule about slow settings"),
        Check(check_precision, Stage.TIME, "the rule about precision"),
        Check(check_launches, Stage.TIME, "the rule about loops and hooks"),
    ),
    order=70,
    is_settled=_is_settled,
)
