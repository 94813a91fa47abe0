"""Follows the RAM that this process and its loader's workers hold."""

import math
import time
from collections import deque
from collections.abc import Mapping

from ..hardware import ram
from ..hardware.host import worker_pids
from ..records.base import Mode
from ..records.placement import HostRam, RamPoint
from ..runtime import clock

# Reading a worker walks its page tables. That may take this share of a core, in bursts this long.
_MAX_SHARE = 0.005
_MAX_BURST_S = 0.1
_MAX_PUBLISHED = 1024
_POINTS_A_WINDOW = 6


class RamCollector:
    """The watcher's thread calls `sample`, and the training thread the rest. No step reads.

    `done` has the steps so far.
    """

    def __init__(self, done: Mapping[Mode, int]) -> None:
        self._done = done
        self._workers: Mapping[int, ram.Ram] = {}  # by PID, the oldest first; replaced as a whole
        self._available_bytes: int | None = None
        self._sampled_at = clock.now()
        self._allowance_s = _MAX_BURST_S
        self._published: deque[tuple[int, RamPoint]] = deque(maxlen=_MAX_PUBLISHED)

    def sample(self) -> None:
        """Takes a reading, of as many workers as there is time for."""
        now = clock.now()
        earned_s = _MAX_SHARE * (now - self._sampled_at)
        self._allowance_s = min(self._allowance_s + earned_s, _MAX_BURST_S)
        self._sampled_at = now
        self._read_workers()
        self._available_bytes = ram.available_bytes()
        self.read_own()

    def read_own(self) -> None:
        """Reads this process alone, and adds the latest figures of the workers that still run.

        A worker that has not been read yet is taken to be like the smallest that has.
        """
        step = self._done["train"]
        own = ram.of_this_process()
        latest = self._workers
        smallest = min(latest.values(), default=ram.Ram(0, 0))
        workers = [latest.get(pid, smallest) for pid in worker_pids()]
        resident = own.resident_bytes + sum(worker.resident_bytes for worker in workers)
        point = RamPoint(step, own.data_bytes, sum(worker.data_bytes for worker in workers))
        self._published.append((resident, point))

    def take(self) -> HostRam | None:
        """Returns the readings since the last call, thinned out but for the latest."""
        readings = [self._published.popleft() for _ in range(len(self._published))]
        if not readings:
            return None
        points = list({point.step: point for _, point in readings}.values())
        stride = math.ceil(len(points) / _POINTS_A_WINDOW)
        return HostRam(
            peak_bytes=max(resident for resident, _ in readings),
            available_bytes=self._available_bytes,
            points=tuple(reversed(points[::-stride])),
        )

    def _read_workers(self) -> None:
        """Reads the new workers first, and then those that have waited longest."""
        pids = worker_pids()
        workers = {pid: found for pid, found in self._workers.items() if pid in pids}
        for pid in [*(pid for pid in pids if pid not in workers), *workers]:
            if self._allowance_s <= 0:
                break
            started = time.thread_time()
            workers.pop(pid, None)
            workers[pid] = ram.of_worker(pid) or ram.Ram(0, 0)
            self._allowance_s -= time.thread_time() - started
        self._workers = workers or self._workers
