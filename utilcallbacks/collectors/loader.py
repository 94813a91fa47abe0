"""Reads what the makers of batches are doing: worker processes, this process, and its threads."""

from collections import deque

from ..analysis.totals import add_loads
from ..hardware import host
from ..records.setup import Pipeline
from ..records.thresholds import LIMITS
from ..records.timing import LoaderLoad
from ..runtime import clock
from ..runtime.backoff import Backoff
from .loader_threads import LoaderThreads
from .phases import PhaseTimer
from .stack_places import StackReader

_KERAS_SOURCES = ("pydataset", "sequence", "generator")


class LoaderCollector:
    """The watcher's thread calls `read_if_waiting` and publishes. The training thread `take`s."""

    def __init__(self, timer: PhaseTimer) -> None:
        self._timer = timer
        self._workers: host.Workers | None = None
        self._threads: LoaderThreads | None = None
        self._gap = Backoff(first=0.15, factor=1.2, longest=20.0)
        self._due_at = 0.0
        self._published: deque[LoaderLoad] = deque()
        self._taken: tuple[float, float] | None = None  # when, and the CPU time by then

    def watch(self, pipeline: Pipeline, reader: StackReader) -> bool:
        """Watches the processes or threads that make this pipeline's batches, if there are any."""
        others = any(other.processes for other in pipeline.others)
        if (pipeline.workers and pipeline.processes) or others:
            self._workers = self._workers or host.Workers()
        if pipeline.python_stage or pipeline.kind in _KERAS_SOURCES:
            self._threads = self._threads or LoaderThreads(self._timer, reader)
        return bool(self._workers or self._threads)

    def read_if_waiting(self, now: float) -> None:
        """Reads workers only while the training thread waits for input, and ever less often.

        Threads are read whatever it does, since a graph may wait for them within the step.
        """
        if self._threads and (load := self._threads.read(now)):
            self._published.append(load)
        timer = self._timer
        waiting = timer.current.kind == "input" and now - timer.since > LIMITS.min_wait_s
        if self._workers and waiting and now >= self._due_at:
            self._due_at = now + self._gap.advance()
            if load := self._workers.read():
                self._published.append(load)

    def rest(self) -> None:
        """Has no sample of the threads stand for the time until now."""
        if self._threads:
            self._threads.rest()

    def take(self) -> LoaderLoad | None:
        """Returns the sum of the readings since the last call, with this process's CPU time."""
        now = clock.now()
        cpu_s = host.cpu_demand_s()
        taken_at, cpu_before_s = self._taken or (now, cpu_s)
        self._taken = (now, cpu_s)
        total = LoaderLoad(own_s=round(now - taken_at, 4), own_cpu_s=round(cpu_s - cpu_before_s, 4))
        while self._published:
            total = add_loads(total, self._published.popleft())
        return total
