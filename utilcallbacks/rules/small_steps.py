"""Each step has too little work to keep the GPU busy.

Launching the step's kernels takes longer than running them. The launches are spread through the
model, so no single line is to blame. If one loop, layer or hook makes most of them, the finding is
[`slow-path`](slow-path.md).

## Why it matters

The CPU sets the pace, and the GPU waits between kernels. A faster GPU would not help.

## How to fix it

Use a larger batch, and tune the learning rate for it. The finding says how much larger, within the
memory that is free, and its cost is what that would gain. Launching more work at once also helps,
with `torch.compile` or Keras's `steps_per_execution`. A model with fewer than a million weights may
train faster on the CPU.

Before:

```python
loader = DataLoader(dataset, batch_size=32)
```

After:

```python
loader = DataLoader(dataset, batch_size=256)
```

Before, in Keras:

```python
model.compile(optimizer="adam", loss="mse")
model.fit(x, y, batch_size=32)
```

After:

```python
model.compile(optimizer="adam", loss="mse", steps_per_execution=16)
model.fit(x, y, batch_size=256)
```

## When it is reported

It is a warning if launching leaves the GPU idle for 40% of the training time or more. Healthy
models spend some of each step on launches, so less is not reported. It needs the GPU's utilization,
either from the driver or from an [estimate](../reference/metrics.md#estimated-utilization) together
with a traced step.

On PyTorch, stack samples have to show that the time goes to launching. In a compiled graph, the
idle time counts only if the number of kernels can account for it. The graph must also have no CPU
work that could not be timed, such as text ops or an input pipeline that it reads itself.
"""

from collections.abc import Iterator

from ..analysis.ignoring import is_ignored_at
from ..analysis.job import JobView
from ..analysis.run import Run
from ..records.findings import Finding
from ..records.job import RankSummary
from ..records.thresholds import LIMITS
from ..records.units import amount
from .core.context import Candidate, Context
from .core.rule import Check, Rule, Stage
from .core.settling import after_a_long_wait
from .shared.launching import MOST, can_compile, exceeds_launching, launchers, launching_samples
from .shared.untimed import has_untimed_input, unexplained_step_idle, untimed_work

CODE = "small-steps"
# With fewer weights than this, the CPU may train the model faster.
MIN_WEIGHTS_FOR_GPU = 1_000_000
BATCH_FACTORS = (2, 4, 8, 16, 32, 64)
# A batch that is larger than both of these changes how the model learns too much to be advised.
MAX_BATCH_FACTOR = 8
ORDINARY_BATCH_SIZE = 128

_AROUND_A_STEP = ("loop", "transfer", "logging", "callback")


def check(context: Context) -> Iterator[Candidate]:
    """Find steps whose launches take longer than their kernels, with no one place to blame."""
    run = context.run
    timing = context.timing
    if any(candidate.inferred for candidate in context.candidates):
        return
    if timing.steady.measured_s < LIMITS.min_measured_s:
        return
    # An estimate misses the work in side streams, until a traced step has shown them.
    if run.util_is_estimate and "train" not in run.traces:
        return
    if timing.share(sum(s.hidden_s for s in timing.sampled)) > 1 - LIMITS.small_steps_idle / 2:
        return  # the stream was full, whatever the driver said
    if sum(one.share for one in launchers(run) if one.trace is not run.slow_trace) < MOST:
        yield from _launched_from_python(context) if run.engine.is_eager else _in_a_graph(context)


def _launched_from_python(context: Context) -> Iterator[Candidate]:
    timing = context.timing
    samples = [
        sample
        for sample in launching_samples(context)
        if not any(is_ignored_at(code, *sample.stack.sites) for code in (CODE, "slow-path"))
    ]
    between_s = _between_steps_s(context)
    host_s = sum(sample.seconds for sample in samples) + between_s
    busy_s = _busy_s(context)
    # Launching that is quicker than the kernels would hide behind them, but for a sync.
    idle_s = min(host_s - busy_s, timing.idle_s)
    if timing.share(idle_s) < LIMITS.small_steps_idle or exceeds_launching(context, idle_s):
        return
    factor = _batch_factor(context.run, host_s / max(busy_s, 1e-9))
    cost = None
    if factor:
        part = 1 - 1 / factor
        cost = timing.share(min(timing.gain_s(samples, part) + part * between_s, timing.idle_s))
    yield Candidate(_finding(context.run, factor, cost), samples=samples, explains_step=True)


def _in_a_graph(context: Context) -> Iterator[Candidate]:
    """A graph's launches cannot be sampled, so they have the idle time that others leave."""
    timing = context.timing
    if untimed_work(context.run) or has_untimed_input(context):
        return
    idle = unexplained_step_idle(context)
    if idle < LIMITS.small_steps_idle or exceeds_launching(context, idle * timing.wall_s):
        return
    busy = timing.share(_busy_s(context))
    factor = _batch_factor(context.run, (idle + busy) / max(busy, 1e-9))
    cost = round(min(idle, (1 - 1 / factor) * (idle + busy)), 4) if factor else None
    yield Candidate(_finding(context.run, factor, cost), explains_step=True, inferred=True)


def _between_steps_s(context: Context) -> float:
    """The GPU's idle time in the framework's brief work around each step. Fewer steps need less."""
    timing = context.timing
    return sum(
        sample.idle_s
        for phase in timing.phases
        if phase.mode == "train" and phase.kind in _AROUND_A_STEP and not timing.in_each_step(phase)
        for sample in timing.samples_in(phase.kind, "train")
        if sample.stack.owner == phase.name and sample.stack.activity == "framework"
    )


def _busy_s(context: Context) -> float:
    return (1 - (context.timing.idle_share or 0)) * context.timing.steady.seconds


def _batch_factor(run: Run, needed: float) -> int | None:
    """How many times as large a batch to advise. None if memory has no room for a larger one."""
    weights = run.placement.gpu_bytes if run.placement else 0
    growing = max((run.peak_bytes or 0) - weights, 0)
    size = run.pipeline("train").batch_size or ORDINARY_BATCH_SIZE
    fitting = [
        factor
        for factor in BATCH_FACTORS
        if factor <= max(MAX_BATCH_FACTOR, ORDINARY_BATCH_SIZE / size)
        if not run.capacity or weights + factor * growing <= LIMITS.full_info * run.capacity
    ]
    return next((factor for factor in fitting if factor >= needed), max(fitting, default=None))


def _finding(run: Run, factor: int | None, cost: float | None) -> Finding:
    message = "Each step has too little work to keep the GPU busy: launching it takes longer "
    message += "than running it."
    trace = run.traces.get("train")
    if trace and trace.launches is not None and not trace.not_counted:
        message += f" No one line or layer makes most of its {trace.gpu_ops:,} ops."
    fuse = _fuse_option(run)
    if factor:
        sizes = _batch_sizes(run, factor)
        advice = f"Use a batch {factor} times as large{sizes}, and tune the learning rate for it."
        advice += f" Or launch more at once, with {fuse}." if fuse else ""
    else:
        advice = f"Launch more at once, with {fuse}. " if fuse else ""
        advice += "Memory has no room for twice the batch."
    if run.placement and run.placement.weights < MIN_WEIGHTS_FOR_GPU:
        advice += f" With only {amount(run.placement.weights)} weights, the CPU may be faster."
    return Finding(code=CODE, severity="warning", message=message, advice=advice, cost=cost)


def _batch_sizes(run: Run, factor: int) -> str:
    """The new size and the old, in brackets."""
    size = run.pipeline("train").batch_size
    option = run.framework.batch_size_option
    if option and len(run.gpus) > 1:  # the option is for each GPU, and the loader's may be for all
        return f" ({option})"
    if not size:
        return ""
    new = f"{option}={factor * size}" if option else f"{factor * size:,}"
    return f" ({new} instead of {size:,})"


def _fuse_option(run: Run) -> str | None:
    """The option that launches more at once. None if the run has them all, or can have none."""
    if not can_compile(run):
        return None
    trace = run.traces.get("train")
    if trace is None or trace.steps_per_execution == 1:
        return run.framework.fuse_option
    return None if trace.launches is None else run.engine.compile_option


def _stands_in_job(finding: Finding, rank: RankSummary, job: JobView) -> bool:
    """A hang explains the idle time of the rank that hung."""
    return rank.rank not in job.hung_ranks


RULE = Rule(
    code=CODE,
    checks=(Check(check, Stage.REMAINDER),),
    order=140,
    is_settled=after_a_long_wait,  # a cause that is found later may take its time
    only_for_cost=True,
    min_cost=LIMITS.small_steps_idle,
    is_fallback=True,
    cost_in_collectives=lambda finding, shares: shares.get("step", 0),
    stands_in_job=_stands_in_job,
)
