"""Runs the engine's tracer on the steps that the schedule picks."""

from collections.abc import Callable

from msgspec.structs import replace

from ..engines.base import Engine, Tracer
from ..monitor.recorder import Recorder
from ..records.base import Mode
from ..records.ops import Trace
from ..records.thresholds import LIMITS
from ..runtime import clock
from ..runtime.guard import Guard
from .memory import MemoryWatch
from .trace_schedule import Schedule

_PART = "op tracing"
_CARD_FULL = "ops, because tracing needs memory and the card is nearly full"
_TOO_SHORT = "ops, because the fit ended before a step was traced"
_FIRST_STEP = "work that starts on the host, which in a first step may be set-up"


class Tracing:
    """With `trace_ops` off, or after a failure, the tracer is one that sees nothing."""

    def __init__(
        self, engine: Engine | None, journal: Recorder, memory: MemoryWatch, guard: Guard
    ) -> None:
        self.schedule = Schedule()
        self.tracer = (guard.run(_PART, engine.tracer) if engine else None) or Tracer()
        self.tracer.on_peak = self._sample_memory
        self._engine = engine
        self._journal = journal
        self._memory = memory
        self._guard = guard
        self.card_bytes: Callable[[], int | None] = lambda: None  # the driver's latest figure
        self._sets_up = False  # the traced step is the fit's first
        self._begin_s = 0.0

    def begin(self, mode: Mode, batch: object) -> bool:
        """Whether the step that starts now is traced."""
        run = self._journal.run
        self._sets_up = mode == "train" and self.schedule.due[mode] == 0
        self.schedule.traced(mode)
        # JAX's host callbacks are worth knowing of before there is a GPU to stall.
        if run.placement and not run.on_gpu and run.start.engine != "jax":
            self.tracer.wanted.clear()
            return False
        if run.start.engine == "torch" and self._card_is_nearly_full():
            self.tracer.wanted.clear()
            if _CARD_FULL not in run.unseen:
                self._journal.add(Trace(mode, unseen=_CARD_FULL))
            return False
        started = clock.now()
        began = self._guard.run(_PART, self.tracer.begin, mode, batch)
        self._begin_s = clock.now() - started
        self._stop_if_failed()
        return bool(began)

    def end(self, failed: bool = False) -> float:
        """Returns the time that the step has lost to `begin` and to this."""
        started = clock.now()
        if trace := self._guard.run(_PART, self.tracer.end, failed):
            self._place_again(trace)
            self._journal.add(_less_set_up(trace) if self._sets_up else trace)
        self._stop_if_failed()
        return self._begin_s + clock.now() - started

    def announced(self) -> bool:
        """Record what the tracer has learnt between traces. Whether there was anything."""
        traces = self._guard.run(_PART, self.tracer.announced) or []
        for trace in traces:
            self._journal.add(trace)
        return bool(traces)

    def close(self) -> None:
        self._guard.always(_PART, self.tracer.close)
        self.announced()  # what it never got to see
        run = self._journal.run
        could = self._engine and run.on_gpu and run.start.engine == "torch"
        if could and "train" not in run.traces and not run.unseen and _PART not in self._guard.off:
            self._journal.add(Trace("train", unseen=_TOO_SHORT))

    def _place_again(self, trace: Trace) -> None:
        """A layer may have gone to the CPU since the last reading, which is what names it."""
        if self._engine and any(work.code == "cpu-tensor" for work in trace.work):
            placement = self._guard.run("weight placement", self._engine.placement)
            if placement and placement.strays and placement != self._journal.run.placement:
                self._journal.add(placement)

    def _stop_if_failed(self) -> None:
        if _PART in self._guard.off:
            self.close()
            self.tracer.wanted.clear()

    def _sample_memory(self) -> None:
        self._guard.run("memory readings", self._memory.sample)

    def _card_is_nearly_full(self) -> bool:
        run = self._journal.run
        now = self._memory.latest
        if now is None:
            return False
        limits = [now.limit_bytes, sum(card.device.total_bytes or 0 for card in run.cards)]
        used = self.card_bytes() or run.device_bytes
        own = now.reserved_bytes
        if run.capacity and used and own is not None:  # contexts and other processes take a part
            limits.append(run.capacity - max(used - max(own, run.reserved_bytes or 0), 0))
        limit = min(filter(None, limits), default=run.capacity)
        peak = max(run.peak_bytes or 0, self._memory.peak or 0)
        return bool(limit and peak >= LIMITS.full_info * limit)


def _less_set_up(trace: Trace) -> Trace:
    """A first step fills caches, so only its work on data from the GPU is sure to be a habit."""
    work = tuple(piece for piece in trace.work if piece.from_gpu)
    if len(work) == len(trace.work):
        return trace
    return replace(trace, work=work, cpu_ops=trace.cpu_ops if work else 0, unseen=_FIRST_STEP)
