"""`memory-growth`: memory in use that rises from step to step."""

import itertools
from collections.abc import Iterator, Sequence

from ..analysis.run import Run
from ..records.findings import Finding
from ..records.thresholds import LIMITS
from ..records.units import size

Points = Sequence[tuple[int, int]]  # (step, bytes in use)


def memory_growth(run: Run, limit: int | None) -> Finding | None:
    """`limit` is the memory that the run can have."""
    for points, least_bytes, step, note in _candidates(run, limit):
        if not _rises_throughout(points):
            continue
        (first_step, first) = points[0]
        (last_step, last) = points[-1]
        per_step = (last - first) / (last_step - first_step)
        headroom = None if limit is None else max(limit - max(run.peak_bytes or 0, last), 0)
        left = None if headroom is None else int(headroom / per_step)
        if last - first < least_bytes or (left or 0) > LIMITS.growth_steps_left:
            continue
        message = f"Memory in use grows by {size(per_step)} a {step}, and has reached {size(last)}."
        if left is not None:
            message += f" At that rate the card is full in about {left:,} steps."
        return Finding(
            code="memory-growth",
            severity="warning",
            message=message + note,
            advice="Something keeps each step's tensors, such as a list of outputs or a running "
            "sum of losses. Detach what you keep, and keep totals rather than tensors.",
        )
    return None


def _candidates(run: Run, limit: int | None) -> Iterator[tuple[Points, float, str, str]]:
    """Each series, the growth from which it counts, what its steps are, and a note on it."""
    across = run.across_epochs.items()
    least = LIMITS.growth_bytes
    if len(across) >= LIMITS.growth_epochs:
        yield across, least, "step", ""
    epochs = [epoch.items() for epoch in run.in_epochs]
    complete = [points for points in reversed(epochs) if len(points) >= LIMITS.growth_points][:2]
    for points in complete:
        # An epoch that grew while the next stayed level has only filled a cache.
        if points is complete[0] or min(used for _, used in complete[0]) < points[-1][1]:
            grown = points[-1][1] - points[0][1]
            freed = len(across) > 1 and across[-1][1] < across[0][1] + grown / 2
            note = " It is freed at the end of each epoch, so a longer epoch would fail."
            yield points, least, "step", note if freed else ""
    joined = [point for points in epochs for point in points]
    if not complete and len(joined) >= LIMITS.growth_points:  # epochs of a few steps
        yield joined, least, "step", ""
    if len(run.in_validation) >= LIMITS.growth_points and limit:
        yield run.in_validation, LIMITS.validation_growth * limit, "validation step", ""


def _rises_throughout(points: Points) -> bool:
    """Each third of the steps must have its share of the growth, and it must never fall far."""
    (first_step, first) = points[0]
    (last_step, last) = points[-1]
    grown = last - first
    if grown <= 0 or last_step <= first_step:
        return False
    thirds = [first_step + (last_step - first_step) * n / 3 for n in range(4)]
    levels = [min(points, key=lambda point: abs(point[0] - step))[1] for step in thirds]
    falls = sum(max(a[1] - b[1], 0) for a, b in itertools.pairwise(points))
    return all(b - a >= grown / 8 for a, b in itertools.pairwise(levels)) and falls <= grown / 4
