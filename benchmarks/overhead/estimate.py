"""What estimating utilization adds at most: short epochs, in which the host sets the pace."""

from collections.abc import Iterator
from functools import partial
from time import perf_counter

from tools.simgpu import nvml
from utilcallbacks.lightning import GPUMonitor

from .lightning_fits import NearlyEmpty
from .pairs import Row, format_added, interleave

STEPS = 3000
EPOCHS = 4


def rows(device: str, rounds: int) -> Iterator[Row]:
    """Whole monitored fits on a MIG slice, against the same on a whole GPU."""
    if device != "sim":
        yield "Utilization estimated", "not measured: it runs on simulated GPUs only"
        return
    _fit_s(mig_slices=1)  # imports happen once a process
    times = interleave({"driver": partial(_fit_s, 0), "estimate": partial(_fit_s, 1)}, rounds)
    title = f"Epochs of {min(times['driver']) / EPOCHS:.1f} s, with utilization estimated"
    yield title, format_added(times["driver"], times["estimate"])


def _fit_s(mig_slices: int) -> float:
    from tools.small_fit import trainer

    fitter = trainer([GPUMonitor()], EPOCHS)
    nvml.put("mig", mig_slices)
    began = perf_counter()
    fitter.fit(NearlyEmpty(step_done=lambda: False), range(STEPS))
    return perf_counter() - began
