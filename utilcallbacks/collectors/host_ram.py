"""Follows the RAM that this process and its loader's workers hold."""

import math
import os
import time
from collections import deque
from collections.abc import Mapping

from ..hardware import ram
from ..hardware.host import worker_pids
from ..records.base import Mode
from ..records.placement import HostRam, RamPoint
from ..runtime import clock

# Finding what the workers share is slow. It may take this share of a core, in bursts this long.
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
        # What each worker shares, by PID, the oldest reading first. It is replaced as a whole.
        self._shared: Mapping[int, ram.Ram | None] = {}
        self._available_bytes: int | None = None
        self._sampled_at = clock.now()
        self._allowance_s = _MAX_BURST_S
        self._published: deque[tuple[int, RamPoint]] = deque(maxlen=_MAX_PUBLISHED)

    def sample(self) -> None:
        """Takes a reading, after bringing up to date what is slow to read."""
        now = clock.now()
        earned_s = _MAX_SHARE * (now - self._sampled_at)
        self._allowance_s = min(self._allowance_s + earned_s, _MAX_BURST_S)
        self._sampled_at = now
        self._read_shared()
        self._available_bytes = ram.available_bytes()
        self.read()

    def read(self) -> None:
        """Takes a reading from the kernel's counts, which is tens of microseconds a process."""
        step = self._done["train"]
        if own := ram.of_process(os.getpid()):
            workers = [found for pid in worker_pids() if (found := self._added_by(pid, own))]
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

    def _added_by(self, pid: int, own: ram.Ram) -> ram.Ram | None:
        """What a worker holds alone. Until that is read, it is taken to share all that it can."""
        whole = ram.of_process(pid)
        if whole is None:
            return None
        if shared := self._shared.get(pid):
            return whole.less(shared)
        data_bytes = whole.less(own).data_bytes
        return ram.Ram(data_bytes, data_bytes)

    def _read_shared(self) -> None:
        """Reads the new workers first, and then those that have waited longest."""
        pids = worker_pids()
        shared = {pid: found for pid, found in self._shared.items() if pid in pids}
        for pid in [*(pid for pid in pids if pid not in shared), *shared]:
            if self._allowance_s <= 0:
                break
            started = time.thread_time()
            shared.pop(pid, None)
            shared[pid] = ram.shared_by(pid)
            self._allowance_s -= time.thread_time() - started
        self._shared = shared
