"""Starts and ends the steps whose ops are traced."""

from ..collectors.slow_steps import SlowSteps
from ..collectors.steps import Step
from ..collectors.trace_schedule import TraceSchedule
from ..records.base import Mode
from ..records.thresholds import LIMITS
from ..records.timing import Window
from ..runtime import clock
from ..runtime.guard import Guard, Part
from .collectors import Collectors
from .windows import Windows

_SETTLED_SHARE = 0.002  # of a settled run's time, for its scheduled traces


class StepTracing:
    """Traces the steps that `schedule` or the tracer asks for, and slow steps that recur.

    Stack sampling and the timing of garbage collections are paused meanwhile.
    """

    def __init__(self, collectors: Collectors, windows: Windows, guard: Guard) -> None:
        self.schedule = TraceSchedule()
        self.is_active = False
        self._slow_steps = SlowSteps()
        self._affordable_at = 0.0
        self._is_aimed = False  # the latest traced step was, at a slow one
        self._recurring_work = 0  # as that step began
        self._ops = collectors.ops
        self._tracer = collectors.tracer
        self._stacks = collectors.stacks
        self._garbage = collectors.garbage
        self._steps = collectors.steps
        self._windows = windows
        self._guard = guard

    @property
    def is_affordable(self) -> bool:
        """Whether a settled run has gone on for long enough to pay for its latest trace."""
        return clock.now() >= self._affordable_at

    def make_affordable(self) -> None:
        """The run has changed, so the next trace that is scheduled is worth its time."""
        self._affordable_at = 0

    def steps_until_due(self, mode: Mode) -> float:
        """How many steps come before the next traced one."""
        if mode in self._tracer.wanted:
            return 0
        due = self.schedule.due[mode]
        return (min(due, self._slow_steps.due) if mode == "train" else due) - self._steps.done[mode]

    def begin_if_due(self, mode: Mode, batch: object) -> None:
        if self.steps_until_due(mode) > 0:
            return
        done = self._steps.done[mode]
        is_first_step = mode == "train" and self.schedule.due[mode] == 0 and not done
        self._is_aimed = mode == "train" and done >= self._slow_steps.due
        self.schedule.traced(mode, done)
        self._stacks.set_paused(True)
        self._garbage.set_paused(True)
        self.is_active = bool(self._ops.begin(mode, batch, is_first_step))
        self._stacks.set_paused(self.is_active or self._windows.warm_up)
        self._garbage.set_paused(self.is_active)
        self._close_if_failed()
        if self._is_aimed and self.is_active:
            self._recurring_work = self._ops.recurring_work() or 0
        elif self._is_aimed:
            self._slow_steps.end_attempt()

    def end(self, failed: bool = False) -> float | None:
        """Returns the time that tracing has added to the open step, or None if it is not traced."""
        if not self.is_active:
            return None
        self.is_active = False
        seconds = self._ops.end(failed, self._slow_steps.rate if self._is_aimed else None)
        self._close_if_failed()
        self._stacks.count_from_now()
        self._stacks.set_paused(self._windows.warm_up)
        self._garbage.set_paused(False)
        return seconds or 0.0

    @property
    def own_excess_s(self) -> float:
        """The time beyond a typical step's that the latest traced one would have taken anyway."""
        return self._slow_steps.expected_excess_s if self._is_aimed else 0

    def after_step(self, step: Step, traced: bool) -> None:
        """Learns which steps are slow, from a training step that was not routine."""
        excess_s = self._steps.of["train"].excess_s
        if traced:
            cost_s = step.seconds - (self._steps.of["train"].typical_s or 0)
            self._affordable_at = step.ended_at + cost_s / _SETTLED_SHARE
        if traced and self._is_aimed:
            found = (self._ops.recurring_work() or 0) > self._recurring_work
            self._slow_steps.traced(step.number, step.seconds, found)
        elif step.is_slow and excess_s > 0 and self._tracer.follows_schedule:
            self._slow_steps.add(step.number, step.ended_at, excess_s)

    def after_window(self, window: Window) -> None:
        """Has the run looked at afresh if its step time has changed."""
        if window.timed_steps >= LIMITS.min_steady_steps and not window.warm_up:
            step_s = window.timed_s / window.timed_steps
            if self.schedule.note_step_time(step_s, self._steps.done["train"]):
                self._stacks.restart()

    def close(self) -> None:
        """Takes the tracer's hooks off, and records what it never saw."""
        self.is_active = False
        self._ops.close()
        self._ops.record_unseen()

    def _close_if_failed(self) -> None:
        if Part.OP_TRACING in self._guard.off:
            self._ops.close()
            self._tracer.wanted.clear()
