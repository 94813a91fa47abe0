"""The GPU waits for Python, NumPy or another CPU library.

The monitor samples the Python stack while the GPU is idle, and names the line of yours that takes
the most time.

## Why it matters

The GPU has nothing to do until that code returns.

## How to fix it

Compute the result with tensors on the GPU. If the code has to run on the CPU, move it into the data
loader, or run it less often.

Before:

```python
accuracy = sklearn.metrics.accuracy_score(y.cpu(), logits.argmax(1).cpu())
```

After:

```python
accuracy = (logits.argmax(1) == y).float().mean()
```

## When it is reported

It is a warning if it costs 10% of the training time, and info from 5%. Small pieces of code are
added up into one finding. Code that runs while the GPU still has work queued costs nothing, and is
not reported. Nor is code that runs only once.

It covers the training and validation steps, and in a hand-written loop also the code between
epochs. A slow callback, logger or checkpoint is [`loop-overhead`](loop-overhead.md).

## How to silence it

To keep one call, put a comment on its line, or on a line of yours that leads to it:

```python
reward = simulator.score(actions)  # utilcallbacks: ignore[host-code]
```
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ..analysis.idle_time import IdleTimeModel, severity
from ..analysis.ignoring import is_ignored_at
from ..analysis.op_costs import samples_of
from ..analysis.samples import Function, Sampled, function_of, hottest, idle_s, recurs
from ..records.base import Site
from ..records.findings import Finding, at
from ..records.thresholds import LIMITS
from ..records.units import duration
from .core.context import Candidate, Context
from .core.rule import Check, Rule, Stage, one_per_run
from .core.settling import LONG_WAIT_S, Progress, when_cost_is_clear
from .shared.between_epochs import between_epochs

CODE = "host-code"
# A helper function is host code as a whole if it launches ops for at most this share of its time.
MAX_LAUNCH_SHARE = 0.10
# Steps that take this many times the mean do something that the others do not.
MIN_SLOW_FACTOR = 2


def check_step(context: Context) -> Iterator[Candidate]:
    """Find the host code in the step that no op explains. Small pieces are added up into one."""
    if not context.run.on_gpu:
        return
    timing = context.timing
    large: list[list[Sampled]] = []
    small: list[Sampled] = []
    for piece in _pieces(context):
        if timing.share(_gain_s(timing, piece)) >= LIMITS.warn_cost:
            large.append(piece)
        elif idle_s(piece) >= LIMITS.min_wait_s / 4 * timing.steps:
            small += piece
    for samples in (*large, small):
        seconds = _gain_s(timing, samples)
        if severity(timing.share(seconds)):
            finding = finding_for(timing, samples, seconds)
            yield Candidate(finding, samples=samples, explains_step=True)


def check_between_epochs(context: Context) -> Iterator[Candidate]:
    """Find the host code between the epochs of a hand-written loop."""
    return between_epochs(
        context.timing,
        "code",
        code=CODE,
        cause=None,
        waits_for="{whose} code",
        advice="Run it less often or in the background, or compute it on the device. If it is "
        "validation, pass its loader through monitor.validation() to see its cause.",
    )


def finding_for(
    timing: IdleTimeModel, samples: Sequence[Sampled], seconds: float, on_copied_data: bool = False
) -> Finding:
    """The finding for one piece of host code, whose removal would give back `seconds`."""
    hot = hottest(samples).stack
    whose = hot.library if hot.library and hot.library != "python" else "host"
    where = next((s.function for s in hot.sites if s.function != "<lambda>"), "a lambda")
    if len(hot.sites) > 1:
        where += f", called from {hot.sites[1]}"
    if on_copied_data:
        where += ", on data copied from the GPU"
    cost = timing.share(seconds)
    wait = ("up to " if timing.is_overstated else "") + idle_each_time(timing, samples)
    return Finding(
        code=CODE,
        severity=severity(cost) or "info",
        message=f"The GPU waits {wait} for {whose} code in {where}.",
        advice="Compute it with tensors on the device instead. If it has to run on the host, run "
        "it less often, or outside the training thread.",
        cost=cost,
        **at(hot.sites[0]),
    )


def _gain_s(timing: IdleTimeModel, samples: Sequence[Sampled]) -> float:
    is_ordinary = idle_s(samples) < LIMITS.min_wait_s / 2 * timing.steps  # as any step's Python
    return 0 if is_ordinary else timing.gain_s(samples)


def idle_each_time(timing: IdleTimeModel, samples: Sequence[Sampled]) -> str:
    """How long the GPU idles for this code, as in "12 ms a step"."""
    if all(sample.stack.mode == "validation" for sample in samples):
        return f"{duration(idle_s(samples) / max(timing.steady.validations, 1))} a validation"
    return f"{duration(idle_s(samples) / timing.steps)} a step"


def _pieces(context: Context) -> list[list[Sampled]]:
    """Samples of host code, grouped as a user would remove them: a helper with all it calls."""
    timing = context.timing
    # An op whose finding a comment drops still explains its lines.
    works = (work for group in context.op_groups for work in group.works)
    of_ops = {sample for work in works for sample in samples_of(timing, work)}
    in_step = [sample for sample in timing.samples_in("step") if sample.stack.sites]
    code = [sample for sample in in_step if sample.stack.activity == "code" and not sample.waits]
    launching = [sample for sample in in_step if sample.stack.activity in ("launch", "framework")]
    code_at = _seconds_by_line(code)
    launching_at = _seconds_by_line(launching)
    code_in = _seconds_by_function(code)
    launching_in = _seconds_by_function(launching)
    # With no traced step, a line of the user's that launches an op looks like any other.
    launches_unknown = context.run.engine.is_eager and not context.run.traces
    min_own_s = LIMITS.min_wait_s * timing.steps if launches_unknown else 0
    groups: dict[object, list[Sampled]] = defaultdict(list)
    for sample in code:
        line, *callers = sample.stack.sites
        # The Python around a model's ops is the cost of launching them.
        is_glue = code_at[line] < max(launching_at[line], 0 if sample.stack.library else min_own_s)
        if is_glue or sample in of_ops or is_ignored_at(CODE, line, *callers):
            continue
        helpers = map(function_of, reversed(sample.stack.sites[:-1]))
        host_only = (f for f in helpers if launching_in[f] <= MAX_LAUNCH_SHARE * code_in[f])
        groups[sample.stack.mode, next(host_only, function_of(line))].append(sample)
    by_line: dict[object, list[Sampled]] = defaultdict(list)  # one line may have several callers
    for group in filter(recurs, groups.values()):
        hot = hottest(group).stack
        by_line[hot.mode, hot.sites[0]] += group
    return list(by_line.values())


def _seconds_by_line(samples: Iterable[Sampled]) -> dict[Site, float]:
    seconds: dict[Site, float] = defaultdict(float)
    for sample in samples:
        seconds[sample.stack.sites[0]] += sample.seconds
    return seconds


def _seconds_by_function(samples: Iterable[Sampled]) -> dict[Function, float]:
    """Each function's time, with that of the functions that it calls."""
    seconds: dict[Function, float] = defaultdict(float)
    for sample in samples:
        for function in set(map(function_of, sample.stack.sites)):
            seconds[function] += sample.seconds
    return seconds


def _is_settled(finding: Finding, progress: Progress) -> bool:
    """Until a slow step has been traced, its ops and syncs look like host code."""
    run = progress.run
    key = ("step", "train", "")
    steps = run.steady.phases.get(key)
    mean_s = steps.seconds / max(run.steady.steps, 1) if steps else 0
    has_slow_steps = run.steady.next_longest_s.get(key, 0) > MIN_SLOW_FACTOR * mean_s
    awaits_trace = progress.traces_ops and has_slow_steps and progress.steady_s < LONG_WAIT_S
    return when_cost_is_clear(finding, progress) and not awaits_trace


RULE = Rule(
    code=CODE,
    checks=(
        Check(check_step, Stage.TIME),
        Check(check_between_epochs, Stage.TIME, "the rule about work between epochs"),
    ),
    order=60,
    is_settled=_is_settled,
    subject=one_per_run,
    only_for_cost=True,
    can_begin_late=True,
    limited_by_input=True,
)
