"""Runs the engine's tracer on single steps, and records what it saw."""

from collections.abc import Callable

from msgspec.structs import replace

from ..analysis.run import Run
from ..engines.base import Tracer
from ..records.base import Mode
from ..records.entries import AnyEntry
from ..records.ops import Trace
from ..records.placement import Placement
from ..records.thresholds import LIMITS
from ..runtime import clock
from .memory import MemoryCollector

_GPU_FULL = "ops, because tracing needs memory and the card is nearly full"
_TOO_SHORT = "ops, because the fit ended before a step was traced"
_FIRST_STEP = "work that starts on the host, which in a first step may be set-up"


class OpCollector:
    """Traces the steps that it is told to, unless the GPU is unused or nearly full.

    `gpu_used_bytes` gives the driver's latest figure for all processes.
    """

    def __init__(
        self,
        tracer: Tracer,
        run: Run,
        record: Callable[[AnyEntry], None],
        *,
        memory: MemoryCollector,
        read_placement: Callable[[], Placement | None],
        gpu_used_bytes: Callable[[], int | None],
    ) -> None:
        self._tracer = tracer
        self._run = run
        self._record = record
        self._memory = memory
        self._read_placement = read_placement
        self._gpu_used_bytes = gpu_used_bytes
        self._is_first_step = False
        self._begin_s = 0.0

    def begin(self, mode: Mode, batch: object, is_first_step: bool) -> bool | None:
        """Starts on the step that comes next. Returns whether it is traced."""
        run = self._run
        self._is_first_step = is_first_step
        if run.placement and not run.on_gpu and not self._tracer.works_without_gpu:
            self._tracer.wanted.clear()
            return False
        if self._tracer.needs_gpu_memory and self._gpu_is_nearly_full():
            self._tracer.wanted.clear()
            if _GPU_FULL not in run.unseen:
                self._record(Trace(mode, unseen=_GPU_FULL))
            return False
        started = clock.now()
        began = self._tracer.begin(mode, batch)
        self._begin_s = clock.now() - started
        return began

    def end(self, failed: bool) -> float | None:
        """Records the step's trace. Returns the time that the step lost to `begin` and to this."""
        started = clock.now()
        if trace := self._tracer.end(failed):
            self._record_new_strays(trace)
            self._record(_without_set_up(trace) if self._is_first_step else trace)
        return self._begin_s + clock.now() - started

    def record_announced(self) -> bool | None:
        """Records what the tracer has learnt between traces. Returns whether there was any."""
        traces = self._tracer.announced()
        for trace in traces:
            self._record(trace)
        return bool(traces)

    def record_unseen(self) -> None:
        """Records, once closed, what the tracer never got to see."""
        self.record_announced()
        run = self._run
        missed = self._tracer.follows_schedule and run.on_gpu and "train" not in run.traces
        if missed and not run.unseen:
            self._record(Trace("train", unseen=_TOO_SHORT))

    def close(self) -> None:
        """Takes the tracer's hooks off."""
        self._tracer.close()

    def _record_new_strays(self, trace: Trace) -> None:
        """A layer may have gone to the CPU since the last reading, which is what names it."""
        if any(work.code == "cpu-tensor" for work in trace.work):
            placement = self._read_placement()
            if placement and placement.strays and placement != self._run.placement:
                self._record(placement)

    def _gpu_is_nearly_full(self) -> bool:
        run = self._run
        self._memory.fold()
        allocator = self._memory.latest
        if allocator is None:
            return False
        limits = [allocator.limit_bytes, sum(gpu.device.total_bytes or 0 for gpu in run.gpus)]
        used = self._gpu_used_bytes() or run.device_bytes
        if run.capacity and used and allocator.reserved_bytes is not None:
            # CUDA's contexts and other processes take a part.
            ours = max(allocator.reserved_bytes, run.reserved_bytes or 0)
            limits.append(run.capacity - max(used - ours, 0))
        limit = min(filter(None, limits), default=run.capacity)
        peak = max(run.peak_bytes or 0, self._memory.peak_bytes or 0)
        return bool(limit and peak >= LIMITS.full_info * limit)


def _without_set_up(trace: Trace) -> Trace:
    """A first step fills caches, so only its work on data from the GPU is sure to recur."""
    work = tuple(piece for piece in trace.work if piece.from_gpu)
    if len(work) == len(trace.work):
        return trace
    return replace(trace, work=work, cpu_ops=trace.cpu_ops if work else 0, unseen=_FIRST_STEP)
