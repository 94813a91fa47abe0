"""The host: the cores this process may use, and what it and its workers do with them."""

import contextlib
import math
import multiprocessing.process
import os
import time
from pathlib import Path

import psutil

from ..records.timing import LoaderLoad
from ..runtime import clock


def usable_cores(root: Path = Path("/")) -> int:
    """The fewest that the CPU affinity and any cgroup's quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min([cores or 1, *map(math.floor, _quotas(root))]), 1)


def _quotas(root: Path) -> list[float]:
    """The quota of this process's cgroup and of each one above it, in version 2 or 1."""
    mount = root / "sys/fs/cgroup"
    quotas = []
    for line in _text(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (mount / controllers / part for part in (group, *group.parents)):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_text(folder / name) for name in names).split()
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                quotas.append(int(words[0]) / int(words[1]))
    return quotas


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError as error:
        if error.errno is None:  # not the system's, but such as a signal handler's TimeoutError
            raise
        return ""


class ProcessUse:
    """This process's CPU time and resident memory."""

    def __init__(self) -> None:
        self._at = clock.now()
        self._cpu_s = time.process_time()

    def read(self) -> tuple[float, int]:
        """Percent of one core since the last call, and bytes resident now."""
        at = clock.now()
        cpu_s = time.process_time()
        pct = 100 * (cpu_s - self._cpu_s) / max(at - self._at, 1e-9)
        self._at = at
        self._cpu_s = cpu_s
        return pct, psutil.Process().memory_info().rss


class Workers:
    """Watches the loader's worker processes. A look takes milliseconds, so take few."""

    def __init__(self) -> None:
        self._at = 0.0
        self._before: dict[int, tuple[dict[int, float], int]] = {}

    def look(self) -> LoaderLoad | None:
        """What the workers that were there last time have done since."""
        before, self._before = self._before, {}
        started, self._at = self._at, clock.now()
        cpu_s = 0.0
        read = 0
        busy_threads = 0
        on_disk = []
        for pid in _worker_pids():
            with contextlib.suppress(psutil.Error, OSError):
                worker = psutil.Process(pid)
                threads = {t.id: t.user_time + t.system_time for t in worker.threads()}
                counters = worker.io_counters() if hasattr(worker, "io_counters") else None
                chars = getattr(counters, "read_chars", getattr(counters, "read_bytes", 0))
                self._before[pid] = (threads, chars)
                if pid in before:
                    old, old_chars = before[pid]
                    used = [max(s - old.get(thread, 0), 0) for thread, s in threads.items()]
                    cpu_s += sum(used)
                    read += chars - old_chars
                    # A pool's threads work about equally. Those that pass batches on do far less.
                    least_s = max(max(threads.values(), default=0) / 4, 0.025)
                    busy = sum(seconds > least_s for seconds in threads.values())
                    busy_threads = max(busy_threads, busy)
                    on_disk.append(worker.status() == psutil.STATUS_DISK_SLEEP)
        if not on_disk:
            return None
        seconds = self._at - started
        return LoaderLoad(seconds, cpu_s, seconds * sum(on_disk) / len(on_disk), read, busy_threads)


def _worker_pids() -> list[int]:
    """Loaders start daemons through `multiprocessing`. Other children may be ranks or loggers.

    `active_children` would also reap them, which is for the thread that started them to do.
    """
    children = list(getattr(multiprocessing.process, "_children", ()))
    with contextlib.suppress(ValueError):  # one was closed meanwhile
        return [child.pid for child in children if child.daemon and child.pid]
    return []
