"""Turns what the GPU sampler has learnt of the machine into entries of the record."""

from collections.abc import Iterator, Sequence

from ..analysis.run import Run
from ..hardware.sampler import GpuSampler
from ..records.entries import AnyEntry
from ..records.gpus import Gpu, Gpus, OtherGpus
from ..records.placement import Device


def new_hardware_entries(
    run: Run, sampler: GpuSampler, devices: Sequence[Device], overdue: bool
) -> Iterator[AnyEntry]:
    """The entries that `run` lacks. `devices` are those that hold its weights.

    Once the driver's answer is `overdue`, the GPUs are recorded without it.
    """
    if sampler.machine and not run.machine:
        yield sampler.machine
    gpus = tuple(reader.gpu for reader in sampler.readers)
    if not gpus and (overdue or sampler.failed):
        gpus = tuple(Gpu(device, unanswered=not sampler.failed) for device in devices)
    if gpus and gpus != run.gpus:
        yield Gpus(gpus)
    if (others := sampler.other_gpus) != run.other_gpus:
        yield OtherGpus(others)
