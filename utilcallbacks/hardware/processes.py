"""Tells this job's processes on a GPU from other people's."""

import os
from collections.abc import Collection
from typing import NamedTuple

import psutil

from .backend import GpuHandle

# Environment variables that the ranks of one job share, and two jobs on one machine do not.
_JOB_VARIABLES = (("MASTER_ADDR", "MASTER_PORT"), ("SLURM_JOB_ID", "SLURM_STEP_ID"))


class GpuProcesses(NamedTuple):
    """Who was on a GPU at one moment. Strangers are processes that are not part of this job."""

    listed: bool | None  # this process is there under its own PID; None if nothing is listed
    own_bytes: int | None
    strangers: int = 0
    strangers_bytes: int = 0
    strangers_pct: float = 0


def read_processes(handle: GpuHandle) -> GpuProcesses | None:
    """The processes on a GPU that this process uses; None if the driver does not list them."""
    memory = handle.memory_by_pid()
    if memory is None:
        return None
    listed = os.getpid() in memory
    if len(memory) <= 1:  # we are on this GPU, so a lone process is us, whatever its PID
        return GpuProcesses(
            listed=listed if memory else None, own_bytes=next(iter(memory.values()), None)
        )
    busy = utilization_of(handle, memory)
    if not listed:
        # A container hides which one we are. Assume that we are the biggest and the busiest.
        sizes = sorted(size or 0 for size in memory.values())
        return GpuProcesses(
            listed=False,
            own_bytes=None,
            strangers=len(memory) - 1,
            strangers_bytes=sum(sizes[:-1]),
            strangers_pct=sum(sorted(busy.values())[:-1]),
        )
    strangers = {pid for pid in set(memory) - own_process_tree() if not _is_another_rank(pid)}
    return GpuProcesses(
        listed=True,
        own_bytes=memory[os.getpid()],
        strangers=len(strangers),
        strangers_bytes=sum(memory[pid] or 0 for pid in strangers),
        strangers_pct=sum(busy.get(pid, 0) for pid in strangers),
    )


def utilization_of(handle: GpuHandle, pids: Collection[int]) -> dict[int, float]:
    """The recent utilization of these processes. Drivers also report some that do not exist."""
    return {pid: pct for pid, pct in handle.utilization_by_pid().items() if pid in pids}


def own_process_tree() -> set[int]:
    """The PIDs of this process and its descendants."""
    try:
        descendants = psutil.Process().children(recursive=True)
    except psutil.Error:
        descendants = []
    return {os.getpid(), *(process.pid for process in descendants)}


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
        for names in _JOB_VARIABLES
    )
