"""Turns the times of paired runs into a ratio with an interval."""

import random
import statistics
from collections.abc import Callable, Mapping, Sequence

Row = tuple[str, str]  # a measurement, and its result


def interleave(runs: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Return the times of each run.

    Each round has each run once, in a new order, so that drift falls on all alike.
    """
    order = list(runs)
    shuffler = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            times[name].append(runs[name]())
    return times


def format_added(base: Sequence[float], other: Sequence[float], digits: int = 1) -> str:
    """The median share added in a pair, and its 95% bootstrap interval if there are several."""
    shares = _shares(base, other)
    median = f"{statistics.median(shares):+.{digits}%}"
    if len(shares) == 1:
        return f"{median} (one round)"
    picker = random.Random(0)
    medians = sorted(statistics.median(picker.choices(shares, k=len(shares))) for _ in range(2000))
    return f"{median} ({medians[50]:+.{digits}%} to {medians[-51]:+.{digits}%})"


def format_step(base: Sequence[float], other: Sequence[float], digits: int = 1) -> str:
    """`format_added` for step times, and then the same as a time."""
    step_s = statistics.median(base)
    added_us = 1e6 * step_s * statistics.median(_shares(base, other))
    return f"{format_added(base, other, digits)}, {added_us:.0f} µs on {1e3 * step_s:.2f} ms"


def _shares(base: Sequence[float], other: Sequence[float]) -> list[float]:
    return [b / a - 1 for a, b in zip(base, other, strict=True)]
