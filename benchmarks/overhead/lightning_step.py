"""A Lightning step: a near-empty one, and that of a job of two ranks."""

from collections.abc import Iterator
from functools import partial

from utilcallbacks.lightning import GPUMonitor

from .lightning_fits import compare_other_monitors, fit_nearly_empty, fit_small
from .pairs import Row
from .steps import compare_steps
from .turns import Schedule


def nearly_empty(seconds: float, rounds: int) -> Iterator[Row]:
    """A step that is nothing but the loop and its callbacks, under each monitor."""
    title = "Near-empty Lightning step"
    schedule = Schedule(seconds, steps_a_turn=10)
    yield from compare_steps(f"{title}, GPUMonitor", fit_nearly_empty, GPUMonitor, schedule, rounds)
    yield from compare_other_monitors(title, fit_nearly_empty, schedule, rounds)


def two_ranks(device: str, seconds: float, rounds: int) -> Iterator[Row]:
    """A DDP step of a small model, with gloo on loopback and a simulated GPU for each rank."""
    title = "Lightning step in a job of two ranks"
    if device != "sim":
        yield title, "not measured: it runs on simulated GPUs only"
        return
    fit = partial(fit_small, lambda: None, ranks=2)
    schedule = Schedule(seconds, ranks=2)
    yield from compare_steps(title, fit, GPUMonitor, schedule, rounds)
