"""The processes on a card: ours, and other people's."""

import os
import time
from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple

import psutil

from .nvml import Nvml

_LOOK_BACK_S = 2.0
# What the ranks of one job have in common, and two jobs on one machine do not.
_OF_A_JOB = (("MASTER_ADDR", "MASTER_PORT"), ("SLURM_JOB_ID", "SLURM_STEP_ID"))


class Neighbours(NamedTuple):
    """One look at a card's processes."""

    listed: bool | None  # ours is there under its own PID; None if nothing is listed
    own_bytes: int | None
    strangers: int = 0
    strangers_bytes: int = 0
    strangers_pct: float = 0


def read_neighbours(nvml: Nvml, handle: Any) -> Neighbours | None:
    """None if the driver does not list processes."""
    if (held := memory_by_pid(nvml, handle)) is None:
        return None
    listed = os.getpid() in held
    if len(held) <= 1:  # we are on this card, so a lone process is us, whatever its PID
        return Neighbours(listed if held else None, next(iter(held.values()), None))
    busy = busy_by_pid(nvml, handle, set(held))
    if not listed:
        # A container hides which one we are. Take it that we are the biggest and the busiest.
        sizes = sorted(size or 0 for size in held.values())
        return Neighbours(
            False, None, len(held) - 1, sum(sizes[:-1]), sum(sorted(busy.values())[:-1])
        )
    strangers = {pid for pid in set(held) - _family() if not _is_another_rank(pid)}
    return Neighbours(
        True,
        held[os.getpid()],
        len(strangers),
        sum(held[pid] or 0 for pid in strangers),
        sum(busy.get(pid, 0) for pid in strangers),
    )


def memory_by_pid(nvml: Nvml, handle: Any) -> dict[int, int | None] | None:
    """The card's processes and their bytes; None if the driver does not list them."""
    processes = nvml.call("nvmlDeviceGetComputeRunningProcesses", handle)
    return None if processes is None else {p.pid: _bytes(p.usedGpuMemory) for p in processes}


def _bytes(used: int | None) -> int | None:
    return used if used is not None and used < 1 << 50 else None


def busy_by_pid(nvml: Nvml, handle: Any, pids: set[int]) -> dict[int, float]:
    """Their recent utilization, in percent, as far as the driver tells it."""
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


def _is_another_rank(pid: int) -> bool:
    if "LOCAL_RANK" not in os.environ and os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1":
        return False
    if pid == os.getppid():  # Lightning's rank 0 starts the others, and set its variables itself
        return True
    try:
        theirs = psutil.Process(pid).environ()
    except (psutil.Error, OSError):
        return False
    return any(
        all(name in theirs and theirs[name] == os.environ.get(name) for name in names)
        for names in _OF_A_JOB
    )
