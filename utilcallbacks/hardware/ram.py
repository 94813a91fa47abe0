"""Reads the RAM of this process, of its workers, and what the host has left."""

import contextlib
import functools
import re
from pathlib import Path
from typing import NamedTuple

import psutil

from .host import cgroup_folders, read_text

_FIELD = re.compile(r"^(\w+):\s+(\d+) kB$", re.MULTILINE)


class Ram(NamedTuple):
    """What one process holds."""

    resident_bytes: int
    data_bytes: int  # without mapped files, which the system can drop and read again


def of_this_process() -> Ram:
    """All its resident pages. The kernel keeps these counts, so it takes microseconds."""
    fields = _fields(Path("/proc/self/status"))
    if "RssAnon" in fields:
        return Ram(fields["VmRSS"], fields["RssAnon"] + fields["RssShmem"])
    info = psutil.Process().memory_info()
    return Ram(info.rss, getattr(info, "private", info.rss))


def of_worker(pid: int) -> Ram | None:
    """The pages that a worker shares with no other process. None if it has ended.

    Those that it still shares with its parent since the fork are in the parent's figure.
    """
    fields = _fields(Path(f"/proc/{pid}/smaps_rollup"))
    if "Private_Dirty" in fields:
        return Ram(fields["Private_Clean"] + fields["Private_Dirty"], fields["Private_Dirty"])
    with contextlib.suppress(psutil.Error):
        private = psutil.Process(pid).memory_full_info().uss
        return Ram(private, private)
    return None


def available_bytes(root: Path = Path("/")) -> int:
    """How much more can be had before the host, or this process's container, runs out."""
    left = [psutil.virtual_memory().available]
    for folder, limit in _cgroup_limits(root):
        statistics = dict(re.findall(r"(\w+) (\d+)", read_text(folder / "memory.stat")))
        names = ("anon", "shmem") if "anon" in statistics else ("total_rss", "total_shmem")
        left.append(limit - sum(int(statistics.get(name, 0)) for name in names))
    return max(min(left), 0)


@functools.cache
def _cgroup_limits(root: Path) -> list[tuple[Path, int]]:
    """This process's cgroups, of version 2 or 1, that limit memory, each with its limit."""
    return [
        (folder, int(text))
        for folder in cgroup_folders(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
        if (text := read_text(folder / name).strip()).isdigit()
    ]


def _fields(path: Path) -> dict[str, int]:
    return {name: int(kib) << 10 for name, kib in _FIELD.findall(read_text(path))}
