"""Memory use rises steadily, on the GPU or in the machine's RAM.

The finding gives the growth for each step, and the number of steps until memory is full. It cannot
name the tensor that holds the memory, because the allocator gives only totals.

## Why it matters

The run fails once memory is full, which may be hours later.

## How to fix it

Look for something that keeps each step's tensors, such as a list of outputs or a running sum of
losses. Detach what you keep, and keep totals instead of whole tensors.

Before:

```python
outputs = []
for x, y in batches:
    outputs.append((model(x), y))
correct = sum((logits.argmax(1) == y).sum() for logits, y in outputs)
```

After:

```python
correct = 0
for x, y in batches:
    correct += (model(x).argmax(1) == y).sum()
```

## When it is reported

Growth on the GPU is a warning once it has been steady for at least 2 MiB, within an epoch or across
epochs. In validation, testing and prediction, where outputs are often kept on purpose, it has to
reach 1% of the GPU's memory. Growth that would take more than two million steps to fill the memory
is not reported, nor is the history of L-BFGS if it fits.

Growth in RAM counts from 128 MiB. If it slows down, it is taken to be a cache, and it takes three
epochs, or three runs in a loop, to tell the two apart. Before that, it is a warning only if RAM
will not last the epoch, or when a run of two epochs finishes. After a run of one epoch it is info.

## Causes

- No cause: the growth is on the GPU.
- `host-ram`: the growth is in the RAM of this process, or of its data loader's workers.
  Memory-mapped files do not count, nor do workers that restart with each epoch. Limit any cache,
  and in a dataset hold long lists as NumPy arrays.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..analysis.memory import memory_limit
from ..analysis.platforms import platform_of
from ..analysis.run import Run
from ..records.findings import Finding, Severity
from ..records.placement import RamPoint
from ..records.thresholds import LIMITS
from ..records.units import size
from .core.context import Context
from .core.rule import Check, Rule, Topic

CODE = "memory-growth"
# Growth across epochs is steady when it shows in each third of this many of them.
MIN_EPOCHS = 4
# Less is a list of losses, which will never fill the GPU. So is growth that leaves more steps.
MIN_GROWTH_BYTES = 2 << 20
MAX_STEPS_LEFT = 2_000_000
# Metrics rightly keep a validation's predictions, which take less than this share of a GPU.
MIN_VALIDATION_GROWTH = 0.01
# Python's and the C library's allocators creep by tens of MiB in a healthy run.
MIN_RAM_GROWTH_BYTES = 128 << 20
MIN_RAM_EPOCHS = 3
# A leak's last third is as steep as its first. A cache that shuffled batches fill is less so.
MIN_RAM_PACE_KEPT = 0.8

Points = Sequence[tuple[int, int]]  # (step, bytes in use)


class _Series(NamedTuple):
    """Readings in which growth may show."""

    points: Points
    min_bytes: float = MIN_GROWTH_BYTES
    step_name: str = "step"
    note: str = ""


def check(context: Context) -> Iterator[Finding]:
    """Find the first series of readings that grows enough to matter."""
    run = context.run
    if not run.on_gpu:
        return
    limit = memory_limit(run)
    kept_by_design = 0 if run.start.task == "fit" else MIN_VALIDATION_GROWTH * (limit or 0)
    held = run.placement.held if run.placement else None
    if held and (limit is None or held.history_bytes < limit):
        kept_by_design += held.history_bytes
    steady_peak = run.steady_peak.measured_bytes or 0
    for series in _series(run, limit):
        if not _rises_throughout(series.points):
            continue
        first_step, first = series.points[0]
        last_step, last = series.points[-1]
        per_step = (last - first) / (last_step - first_step)
        headroom = None if limit is None else max(limit - max(steady_peak, last), 0)
        steps_left = None if headroom is None else int(headroom / per_step)
        if (
            last - first < max(series.min_bytes, kept_by_design)
            or (steps_left or 0) > MAX_STEPS_LEFT
        ):
            continue
        message = (
            f"Memory in use grows by {size(per_step)} a {series.step_name}, and has reached "
            f"{size(last)}."
        )
        if steps_left is not None:
            full = "the card is full"
            if platform_of(run).shares_ram:
                full = "it passes the most that macOS recommends"
            message += f" At that rate {full} in about {steps_left:,} steps."
        yield Finding(
            code=CODE,
            severity="warning",
            message=message + series.note,
            advice=_gpu_advice(run),
        )
        return


def _gpu_advice(run: Run) -> str:
    if run.start.task != "fit":
        return "Something keeps each step's tensors. Move outputs to the CPU, or keep totals."
    return (
        "Something keeps each step's tensors, such as a list of outputs or a running sum of "
        "losses. Detach what you keep, and keep totals rather than tensors."
    )


def _series(run: Run, limit: int | None) -> Iterator[_Series]:
    """The readings across epochs, through the latest epochs, and through a validation."""
    across = run.across_epochs.items()
    if len(across) >= MIN_EPOCHS:
        yield _Series(across)
    epochs = [epoch.items() for epoch in run.in_epochs]
    latest = [points for points in reversed(epochs) if len(points) >= LIMITS.growth_points][:2]
    for points in latest:
        # An epoch that grew while the next stayed level has only filled a cache.
        if points is latest[0] or min(used for _, used in latest[0]) < points[-1][1]:
            grown = points[-1][1] - points[0][1]
            is_freed = len(across) > 1 and across[-1][1] < across[0][1] + grown / 2
            note = " It is freed at the end of each epoch, so a longer epoch would fail."
            yield _Series(points, note=note if is_freed else "")
    joined = [point for points in epochs for point in points]
    if not latest and len(joined) >= LIMITS.growth_points:  # epochs of a few steps
        yield _Series(joined)
    if len(run.in_validation) >= LIMITS.growth_points and limit:
        yield _Series(run.in_validation, MIN_VALIDATION_GROWTH * limit, "validation step")


def check_host(context: Context) -> Iterator[Finding]:
    """Find growth of the host's RAM. A leak on the GPU keeps objects there too, and comes first."""
    run = context.run
    if context.found(CODE):
        return
    for in_workers in (False, True):
        for points, severity in _ram_series(run, in_workers):
            if finding := _ram_finding(run, points, in_workers, severity):
                yield finding
                return


def _ram_series(run: Run, in_workers: bool) -> Iterator[tuple[Points, Severity]]:
    """The readings in which a rise is a finding, each whole and then from its middle on."""

    def levels(points: Sequence[RamPoint]) -> Points:
        return [(p.step, p.workers_bytes if in_workers else p.own_bytes) for p in points]

    ram = run.ram
    first = levels(ram.first_epoch.items())
    later = levels(ram.later.items())
    # A run that only predicts or evaluates keeps its outputs by design.
    finished = run.start.task == "fit" and run.end is not None and run.end.outcome == "finished"
    candidates: list[tuple[Points, int, Severity]] = []
    if not in_workers:
        candidates.append((levels(ram.run_ends), MIN_RAM_EPOCHS, "warning"))
    if not later or later[-1][0] == later[0][0]:  # no second epoch has begun
        if finished:  # RAM has lasted, and one epoch cannot tell a leak from a cache that fills
            candidates.append((first, LIMITS.growth_points, "info"))
        elif _ram_will_not_last(run, first):
            candidates.append((first, LIMITS.growth_points, "warning"))
    elif not in_workers or any(pipeline.persistent for pipeline in run.pipelines.values()):
        candidates.append((levels(ram.epoch_ends.items()), MIN_RAM_EPOCHS, "warning"))
        # What is freed after each epoch rises again, but no higher than it did in the first.
        highest = max(level for _, level in (*first, later[0]))
        is_higher = later[-1][1] - highest >= MIN_RAM_GROWTH_BYTES
        # Each worker has a cache of its own, which shuffling goes on filling in the second epoch.
        is_over = finished and not in_workers and ram.epochs < MIN_RAM_EPOCHS
        if is_higher and (is_over or _ram_will_not_last(run, later)):
            candidates.append((later, LIMITS.growth_points, "warning"))
    for points, needed, severity in candidates:
        # A half of only the fewest points would show too little of a slowing.
        halves = [points[len(points) // 2 :]] if len(points) > 2 * needed else []
        yield from ((part, severity) for part in (points, *halves) if len(part) >= needed)


def _ram_will_not_last(run: Run, points: Points) -> bool:
    """Whether growth at this rate uses up the RAM that is left before the epoch ends."""
    available = run.ram.available_bytes
    if available is None or len(points) < 2 or points[-1][0] == points[0][0]:
        return False
    (first_step, first), (last_step, last) = points[0], points[-1]
    # An epoch of unknown length is taken to be half done.
    batches = run.pipeline("train").batches
    steps_to_go = -last_step % batches if batches else last_step
    return (last - first) / (last_step - first_step) * steps_to_go > available


def _ram_finding(run: Run, points: Points, in_workers: bool, severity: Severity) -> Finding | None:
    (first_step, first), (last_step, last) = points[0], points[-1]
    if last - first < MIN_RAM_GROWTH_BYTES or not _keeps_its_pace(points):
        return None
    per_step = (last - first) / (last_step - first_step)
    available = run.ram.available_bytes
    steps_left = None if available is None else int(available / per_step)
    if (steps_left or 0) > MAX_STEPS_LEFT:
        return None
    whose = "the loader's workers" if in_workers else "this process"
    message = (
        f"The host RAM of {whose} grows by {size(per_step)} a step, and has reached {size(last)}."
    )
    if steps_left is not None:
        message += f" Unless that is a cache, RAM runs out in about {steps_left:,} steps."
    advice = (
        "Something keeps data from each step, such as a list of outputs or batches. Keep totals, "
        "write the rest to disk, and limit any cache."
    )
    if in_workers:
        advice = (
            "The dataset keeps what it loads, or each worker copies its Python objects as it reads "
            "them. Limit any cache, and hold long lists as NumPy arrays."
        )
    return Finding(code=CODE, cause="host-ram", severity=severity, message=message, advice=advice)


def _keeps_its_pace(points: Points) -> bool:
    """Whether it rises in each third of the steps, the last about as much as the first."""
    steps = [step for step, _ in points]
    if steps[-1] <= steps[0]:
        return False

    def level_at(step: float) -> float:
        after = min(max(bisect.bisect(steps, step), 1), len(points) - 1)
        (step_a, level_a), (step_b, level_b) = points[after - 1], points[after]
        return level_a + (level_b - level_a) * (step - step_a) / (step_b - step_a or 1)

    rises = _rise_in_each_third(points, level_at)
    return _is_steady(points, rises, sum(rises)) and rises[-1] >= MIN_RAM_PACE_KEPT * rises[0]


def _rises_throughout(points: Points) -> bool:
    """Whether the readings rise steadily through each third of the steps."""
    first_step, first = points[0]
    last_step, last = points[-1]
    grown = last - first
    if grown <= 0 or last_step <= first_step:
        return False

    def nearest_level(step: float) -> float:
        return min(points, key=lambda point: abs(point[0] - step))[1]

    return _is_steady(points, _rise_in_each_third(points, nearest_level), grown)


def _rise_in_each_third(points: Points, level_at: Callable[[float], float]) -> list[float]:
    first_step = points[0][0]
    levels = [level_at(first_step + (points[-1][0] - first_step) * n / 3) for n in range(4)]
    return [after - before for before, after in itertools.pairwise(levels)]


def _is_steady(points: Points, rises: Sequence[float], grown: float) -> bool:
    """Whether each of the `rises` has its share of the growth, and it never falls far."""
    falls = sum(max(a[1] - b[1], 0) for a, b in itertools.pairwise(points))
    return min(rises) >= grown / 8 and falls <= grown / 4


RULE = Rule(
    code=CODE,
    causes=("host-ram",),
    checks=(Check(check), Check(check_host, part="the rule about the host's RAM")),
    topic=Topic.MEMORY,
    order=200,
)
