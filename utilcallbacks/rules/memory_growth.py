"""Memory in use rises steadily from step to step.

The run will fail once the GPU is full, which may be hours later. It counts from 2 MiB, through an
epoch or across epochs; or from 1% of the card through a validation. The steps left until the card
is full are given. Detach what you keep, and keep totals.

```python
# Before
self.outputs.append(logits)
# After
self.correct += (logits.argmax(1) == y).sum()
```
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..analysis.run import Run
from ..records.findings import Finding
from ..records.thresholds import LIMITS
from ..records.units import size
from .core.context import Context
from .core.rule import Check, Rule, Topic
from .shared.memory import memory_limit

CODE = "memory-growth"
# Growth across epochs is steady when it shows in each third of this many of them.
MIN_EPOCHS = 4
# Less is a list of losses, which will never fill the GPU. So is growth that leaves more steps.
MIN_GROWTH_BYTES = 2 << 20
MAX_STEPS_LEFT = 2_000_000
# Metrics rightly keep a validation's predictions, which take less than this share of a GPU.
MIN_VALIDATION_GROWTH = 0.01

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
    for series in _series(run, limit):
        if not _rises_throughout(series.points):
            continue
        first_step, first = series.points[0]
        last_step, last = series.points[-1]
        per_step = (last - first) / (last_step - first_step)
        headroom = None if limit is None else max(limit - max(run.peak_bytes or 0, last), 0)
        steps_left = None if headroom is None else int(headroom / per_step)
        if last - first < series.min_bytes or (steps_left or 0) > MAX_STEPS_LEFT:
            continue
        message = (
            f"Memory in use grows by {size(per_step)} a {series.step_name}, and has reached "
            f"{size(last)}."
        )
        if steps_left is not None:
            message += f" At that rate the card is full in about {steps_left:,} steps."
        yield Finding(
            code=CODE,
            severity="warning",
            message=message + series.note,
            advice="Something keeps each step's tensors, such as a list of outputs or a running "
            "sum of losses. Detach what you keep, and keep totals rather than tensors.",
        )
        return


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


def _rises_throughout(points: Points) -> bool:
    """Whether each third of the steps has its share of the growth, and it never falls far."""
    first_step, first = points[0]
    last_step, last = points[-1]
    grown = last - first
    if grown <= 0 or last_step <= first_step:
        return False
    thirds = [first_step + (last_step - first_step) * n / 3 for n in range(4)]
    levels = [min(points, key=lambda point: abs(point[0] - step))[1] for step in thirds]
    falls = sum(max(a[1] - b[1], 0) for a, b in itertools.pairwise(points))
    return all(b - a >= grown / 8 for a, b in itertools.pairwise(levels)) and falls <= grown / 4


RULE = Rule(code=CODE, checks=(Check(check),), topic=Topic.MEMORY, order=200)
