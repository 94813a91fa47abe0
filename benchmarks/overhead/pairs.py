"""Interleaves runs, and turns them into ratios with an interval."""

import logging
import os
import random
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence


def silence_logs() -> None:
    """Drop warnings and log lines. The monitor still formats its lines, as that is a cost."""
    warnings.simplefilter("ignore")
    logger = logging.getLogger("utilcallbacks")
    logger.addHandler(logging.FileHandler(os.devnull))
    logger.propagate = False
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)


def round_count(rounds: int) -> int:
    """`rounds`, unless the command line gave another number."""
    return int(os.environ.get("ROUNDS") or rounds)


def interleave(
    runs: Mapping[str, Callable[[], float]], rounds: int, warm_up: bool = True
) -> dict[str, list[float]]:
    """Return the times of each run.

    Each round has each run once, in a new order, so that drift falls on all alike.
    """
    order = list(runs)
    shuffler = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in runs}
    for name in order if warm_up else ():
        runs[name]()
    for _ in range(round_count(rounds)):
        shuffler.shuffle(order)
        for name in order:
            times[name].append(runs[name]())
    return times


def added(base: Sequence[float], other: Sequence[float]) -> tuple[float, float, float]:
    """The median share added in a pair, and its 95% bootstrap interval."""
    shares = [b / a - 1 for a, b in zip(base, other, strict=True)]
    picker = random.Random(0)
    medians = sorted(statistics.median(picker.choices(shares, k=len(shares))) for _ in range(2000))
    return statistics.median(shares), medians[50], medians[-51]


def format_added(base: Sequence[float], other: Sequence[float], digits: int = 1) -> str:
    """The result of `added` as text."""
    return "{:+.{d}%} ({:+.{d}%} to {:+.{d}%})".format(*added(base, other), d=digits)


def print_row(measurement: str, result: str, target: str = "") -> None:
    """Print one row of the Markdown table."""
    print(f"| {measurement} | {result} | {target} |", flush=True)
