"""Interleaves runs, and turns them into ratios with an interval."""

import logging
import os
import random
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence


def quiet() -> None:
    """The monitor still words its lines: they go to a handler that drops them."""
    warnings.simplefilter("ignore")
    logger = logging.getLogger("utilcallbacks")
    logger.addHandler(logging.FileHandler(os.devnull))
    logger.propagate = False
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)


def how_many(rounds: int) -> int:
    """`rounds`, unless the command line gave another number."""
    return int(os.environ.get("ROUNDS") or rounds)


def interleave(
    runs: Mapping[str, Callable[[], float]], rounds: int, warm_up: bool = True
) -> dict[str, list[float]]:
    """Each round has each run once, in a new order, so that drift falls on all alike."""
    order = list(runs)
    shuffler = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in runs}
    for name in order if warm_up else ():
        runs[name]()
    for _ in range(how_many(rounds)):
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


def worded(base: Sequence[float], other: Sequence[float], digits: int = 1) -> str:
    return "{:+.{d}%} ({:+.{d}%} to {:+.{d}%})".format(*added(base, other), d=digits)


def row(measurement: str, result: str, target: str = "") -> None:
    print(f"| {measurement} | {result} | {target} |", flush=True)
