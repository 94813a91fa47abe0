"""The processes on a card: ours, and other people's."""

import os
import time
from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple

import psutil

from .nvml import Nvml

_LOOK_BACK_S = 2.0


class Neighbours(NamedTuple):
    """One look at a card's processes."""

    listed: bool | None  # ours is there under its own PID; None if nothing is listed
    own_bytes: int | None
    strangers: int = 0
    strangers_bytes: int = 0
    strangers_pct: float = 0


def read_neighbours(nvml: Nvml, handle: Any) -> Neighbours | None:
    """None if the driver does not list processes."""
    processes = nvml.call("nvmlDeviceGetComputeRunningProcesses", handle)
    if processes is None:
        return None
    held = {process.pid: _bytes(process.usedGpuMemory) for process in processes}
    listed = os.getpid() in held
    if len(held) <= 1:  # we are on this card, so a lone process is us, whatever its PID
        return Neighbours(listed if held else None, next(iter(held.values()), None))
    busy = _busy_by_pid(nvml, handle, set(held))
    if not listed:
        # A container hides which one we are. Take it that we are the biggest and the busiest.
        sizes = sorted(size or 0 for size in held.values())
        return Neighbours(
            False, None, len(held) - 1, sum(sizes[:-1]), sum(sorted(busy.values())[:-1])
        )
    strangers = set(held) - _family()
    return Neighbours(
        True,
        held[os.getpid()],
        len(strangers),
        sum(held[pid] or 0 for pid in strangers),
        sum(busy.get(pid, 0) for pid in strangers),
    )


def _bytes(used: int | None) -> int | None:
    return used if used is not None and used < 1 << 50 else None


def _busy_by_pid(nvml: Nvml, handle: Any, pids: set[int]) -> dict[int, float]:
    since = int((time.time() - _LOOK_BACK_S) * 1e6)
    samples = nvml.call("nvmlDeviceGetProcessUtilization", handle, since) or []
    readings = defaultdict(list)
    for sample in samples:
        if sample.pid in pids and sample.smUtil <= 100:  # drivers return garbage entries too
            readings[sample.pid].append(sample.smUtil)
    return {pid: fmean(values) for pid, values in readings.items()}


def _family() -> set[int]:
    try:
        children = psutil.Process().children(recursive=True)
    except psutil.Error:
        children = []
    return {os.getpid(), *(child.pid for child in children)}
