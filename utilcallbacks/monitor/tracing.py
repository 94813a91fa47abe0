"""Starts and ends the steps whose ops are traced."""

from ..collectors.trace_schedule import TraceSchedule
from ..records.base import Mode
from ..runtime.guard import Guard, Part
from .collectors import Collectors
from .windows import Windows


class StepTracing:
    """Traces the steps that `schedule` or the tracer asks for, with stack sampling paused."""

    def __init__(self, collectors: Collectors, windows: Windows, guard: Guard) -> None:
        self.schedule = TraceSchedule()
        self.is_active = False
        self._ops = collectors.ops
        self._tracer = collectors.tracer
        self._stacks = collectors.stacks
        self._steps = collectors.steps
        self._windows = windows
        self._guard = guard

    def steps_until_due(self, mode: Mode) -> float:
        """How many steps come before the next traced one."""
        if mode in self._tracer.wanted:
            return 0
        return self.schedule.due[mode] - self._steps.done[mode]

    def begin_if_due(self, mode: Mode, batch: object) -> None:
        if self.steps_until_due(mode) > 0:
            return
        is_first_step = mode == "train" and self.schedule.due[mode] == 0
        self.schedule.traced(mode)
        self._stacks.set_paused(True)
        self.is_active = bool(self._ops.begin(mode, batch, is_first_step))
        self._stacks.set_paused(self.is_active or self._windows.warm_up)
        self._close_if_failed()

    def end(self, failed: bool = False) -> float | None:
        """Returns the time that tracing has added to the open step, or None if it is not traced."""
        if not self.is_active:
            return None
        self.is_active = False
        seconds = self._ops.end(failed)
        self._close_if_failed()
        self._stacks.count_from_now()
        self._stacks.set_paused(self._windows.warm_up)
        return seconds or 0.0

    def close(self) -> None:
        """Takes the tracer's hooks off, and records what it never saw."""
        self.is_active = False
        self._ops.close()
        self._ops.record_unseen()

    def _close_if_failed(self) -> None:
        if Part.OP_TRACING in self._guard.off:
            self._ops.close()
            self._tracer.wanted.clear()
