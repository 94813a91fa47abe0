"""A long Lightning fit of 10 ms steps, all in: start, traced steps, sampling and the verdict."""

import gc
import statistics
import time
from collections.abc import Iterator
from functools import partial

import torch

from utilcallbacks.lightning import GPUMonitor

from .lightning_fits import compare_other_monitors, compute, fit_small
from .pairs import Row, format_added
from .steps import SETTLED_S, WARM_UP_STEPS, fit_in_turns, settled_row, stop_after
from .turns import FORK, Schedule, run_pair

GPU_STEP_S = 0.010
HOST_WORK_S = 0.009  # the loop and the model take about a millisecond more
START_GAP_S = 2  # between busy fits that run side by side, so that no two start or end together

fit_idle = partial(fit_small, partial(compute, HOST_WORK_S))


def idle(seconds: float, rounds: int) -> Iterator[Row]:
    """A fit whose host sets the pace."""
    sides = [partial(fit_in_turns, fit_idle, GPUMonitor, [attached]) for attached in (False, True)]
    bases = []
    others = []
    for number in range(rounds):
        order = -1 if number % 2 else 1  # who goes first
        base, other = run_pair(sides[::order], Schedule(seconds))[::order]
        bases.append(base)
        others.append(other)
    whole = ([timing.seconds for (timing,) in side] for side in (bases, others))
    yield f"Fit of {seconds:g} s, GPU idle while the host computes", format_added(*whole, digits=2)
    if seconds > SETTLED_S:
        yield settled_row(bases, others)
    share = statistics.median(timing.threads_cpu_s for (timing,) in others) / seconds
    yield "CPU time of the monitor's threads in that fit", f"{share:.2%} of a core"


def idle_under_others(seconds: float, rounds: int) -> Iterator[Row]:
    """The steps of the idle fit under other monitors, which do the same in every step."""
    yield from compare_other_monitors("Step of the idle fit", fit_idle, Schedule(seconds), rounds)


def busy(device: str, seconds: float, rounds: int) -> Iterator[Row]:
    """A fit whose GPU sets the pace, so that whole fits can be compared.

    Each process has a simulated GPU of its own and mostly waits for it, so those fits overlap.
    """
    fits = [False, True] * rounds
    overlapping = len(fits) if device == "sim" else 1
    with FORK.Pool(overlapping, maxtasksperchild=1) as pool:
        results = []
        for monitored in fits:
            results.append(pool.apply_async(_time_busy_fit, (seconds, monitored)))
            time.sleep(min(START_GAP_S, seconds))
        times = [result.get() for result in results]
    yield f"Fit of {seconds:g} s, GPU busy", format_added(times[::2], times[1::2], digits=2)


def _time_busy_fit(seconds: float, monitored: bool) -> float:
    """The seconds until the GPU has finished."""
    from tools.device import DEVICE, gpu

    fit = partial(fit_small, partial(gpu.launch, GPU_STEP_S))
    synchronize = torch.get_device_module(DEVICE).synchronize
    fit([GPUMonitor()], stop_after(WARM_UP_STEPS))  # imports happen once a process
    gc.collect()  # the first one after a fork copies the heap
    synchronize()
    started = time.perf_counter()
    fit([GPUMonitor()] if monitored else [], stop_after(round(seconds / GPU_STEP_S)))
    synchronize()
    return time.perf_counter() - started
