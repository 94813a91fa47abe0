"""Runs the engine's tracer on the steps that the schedule picks."""

from ..probes.engine import Engine, Tracer
from ..records.base import Mode
from ..records.ops import Trace
from ..records.thresholds import LIMITS
from .guard import Guard
from .journal import Journal
from .memory import MemoryWatch
from .schedule import Schedule

_PART = "op tracing"


class Tracing:
    """With `trace_ops` off, or after a failure, the tracer is one that sees nothing."""

    def __init__(
        self, engine: Engine | None, journal: Journal, memory: MemoryWatch, guard: Guard
    ) -> None:
        self.schedule = Schedule()
        self.tracer = (guard.run(_PART, engine.tracer) if engine else None) or Tracer()
        self.tracer.on_peak = self._sample_memory
        self._journal, self._memory, self._guard = journal, memory, guard

    def begin(self, mode: Mode, batch: object) -> bool:
        """Whether the step that starts now is traced."""
        run = self._journal.run
        self.schedule.traced(mode)
        # JAX's host callbacks are worth knowing of before there is a GPU to stall.
        if run.placement and not run.on_gpu and run.start.engine != "jax":
            self.tracer.wanted.clear()
            return False
        if run.start.engine == "torch" and self._card_is_nearly_full():
            self.tracer.wanted.clear()
            unseen = "ops, because tracing needs memory and the card is nearly full"
            if unseen not in run.unseen:
                self._journal.add(Trace(mode, unseen=unseen))
            return False
        began = self._guard.run(_PART, self.tracer.begin, mode, batch)
        self._stop_if_failed()
        return bool(began)

    def end(self, failed: bool = False) -> None:
        if trace := self._guard.run(_PART, self.tracer.end, failed):
            self._journal.add(trace)
        self._stop_if_failed()

    def announced(self) -> bool:
        """Record what the tracer has learnt between traces. Whether there was anything."""
        traces = self._guard.run(_PART, self.tracer.announced) or []
        for trace in traces:
            self._journal.add(trace)
        return bool(traces)

    def close(self) -> None:
        self._guard.always(_PART, self.tracer.close)

    def _stop_if_failed(self) -> None:
        if _PART in self._guard.off:
            self.close()
            self.tracer.wanted.clear()

    def _sample_memory(self) -> None:
        self._guard.run("memory readings", self._memory.sample)

    def _card_is_nearly_full(self) -> bool:
        run, now = self._journal.run, self._memory.latest
        limit = (now.limit_bytes if now else None) or run.capacity
        if not now or not limit:
            return False
        others = max((run.device_bytes or 0) - (run.reserved_bytes or limit), 0)
        peak = max(run.peak_bytes or 0, self._memory.peak or 0)
        return peak >= LIMITS.full_info * (limit if now.limit_bytes else limit - others)
