"""Reads what the loader's worker processes are doing while training waits for them."""

from collections import deque

from ..analysis.totals import add_loads
from ..hardware.host import Workers
from ..records.thresholds import LIMITS
from ..records.timing import LoaderLoad
from ..runtime.backoff import Backoff
from .phases import PhaseTimer


class LoaderCollector:
    """The watcher's thread calls `read_if_waiting` and publishes. The training thread `take`s."""

    def __init__(self, timer: PhaseTimer) -> None:
        self._timer = timer
        self._workers = Workers()
        self._gap = Backoff(first=0.15, factor=1.2, longest=20.0)
        self._due_at = 0.0
        self._published: deque[LoaderLoad] = deque()

    def read_if_waiting(self, now: float) -> None:
        """Reads only while the training thread is found waiting for input, and ever less often."""
        timer = self._timer
        waiting = timer.current.kind == "input" and now - timer.since > LIMITS.min_wait_s
        if waiting and now >= self._due_at:
            self._due_at = now + self._gap.advance()
            if load := self._workers.read():
                self._published.append(load)

    def take(self) -> LoaderLoad | None:
        """Returns the sum of the readings since the last call."""
        total = None
        while self._published:
            total = add_loads(total or LoaderLoad(), self._published.popleft())
        return total
