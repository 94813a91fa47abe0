"""Times training steps and validation passes, on the device's clock where there is one.

The host runs ahead of the device, so the gaps between its calls are not step times. An event is
recorded after some steps, and the steps between two events are timed together.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..analysis.totals import StepCounts, add_compile
from ..records.base import Mode
from ..records.setup import Compile
from ..runtime import clock
from .backlog import Backlog
from .pending import PendingSpans, Timestamp
from .phases import PhaseTimer
from .steps import Step, StepCounter

_FIRST_STEPS = 3  # these are asked for compiles even if they are not slow
# An event costs microseconds. The gap between two is this share of the batches timed since the
# last pause, so that a short epoch is timed too, and at most this long.
_EVENT_GAP_SHARE = 0.25
_MAX_EVENT_GAP_S = 0.25
_MAX_LIGHT_EVENT_GAP_S = 2.0


class Pause(NamedTuple):
    """A stretch that is no part of the steady time."""

    start: float
    end: float
    traced: bool = False  # otherwise the framework compiled or tuned


@dataclass
class StepTimes(StepCounts):
    """The part of a `Window` that is measured here."""

    pauses: list[Pause] = field(default_factory=list)


class StepTimer:
    """Looks at each step that is not routine: records events, and sets compiles and traces apart.

    `compiled(mode, batch)` says what the framework has compiled since it was last asked.
    """

    def __init__(
        self,
        steps: StepCounter,
        timer: PhaseTimer,
        compiled: Callable[[Mode, object], Compile | None],
    ) -> None:
        self._steps = steps
        self._timer = timer
        self._compiled = compiled
        self._times = StepTimes()
        self._taken_batches = 0
        self._taken_epoch_starts = 0
        self._latest: Timestamp | None = None  # None after a pause
        self._batches_at_latest = 0
        self._batches_at_pause = 0
        self._lone_start: Timestamp | None = None  # of the only step since the last pause
        self._batches_at_lone_start = 0
        self._is_paused = True
        self._validation_start: Timestamp | None = None
        self._validation_paused_s = 0.0
        self._validations = 0  # that have begun
        self._backlog = Backlog()
        self._has_tuned = False
        self._pending_steps: PendingSpans[int] = PendingSpans(self._add_steps)
        self._pending_validations: PendingSpans[float] = PendingSpans(self._add_validation)

    def before_training_step(self) -> None:
        """Marks where the first step after a pause begins, in case no second one follows it."""
        is_lone = self._is_paused and self._steps.done["train"] > 0
        self._lone_start = Timestamp.record(self._timer.stream, clock.now()) if is_lone else None
        self._batches_at_lone_start = self._steps.batches
        self._is_paused = False

    def add(
        self, step: Step, batch: object, tracing_s: float | None, excess_s: float = 0
    ) -> bool | None:
        """Returns whether the step was an ordinary one, which neither compiled nor was traced.

        `tracing_s` is the time that starting and reading its trace took, if it was traced.
        `excess_s` is how much longer than a typical step it would have been without that.
        """
        own = self._steps.of[step.mode]
        may_compile = step.is_slow or step.number <= _FIRST_STEPS
        compiled = self._compiled(step.mode, batch) if may_compile else None
        if self._lone_start and not self._latest and step.mode == "train":
            self._backlog.mark(self._lone_start, self._steps_before(), is_ordinary=False)
        if compiled:
            self._set_compile_apart(step, compiled)
        elif tracing_s is not None:
            self._set_trace_apart(step, tracing_s, excess_s)
        elif step.number > 1:
            own.add_ordinary(step.seconds)
        if self._has_tuned or step.number <= _FIRST_STEPS:
            is_ordinary = not compiled and tracing_s is None and step.number > 1
            end = Timestamp.record(self._timer.stream, clock.now())
            self._backlog.mark(end, self._steps_before() + 1, is_ordinary)
        if not compiled and (step.number > 1 or step.mode == "validation"):
            own.longest_gap_s = max(own.longest_gap_s, step.since_progress_s)
        if step.mode == "train":
            if compiled or tracing_s is not None:
                self._latest = None
                self._lone_start = None
            if self._event_is_due(step.ended_at, _MAX_EVENT_GAP_S):
                self._record_event(step.ended_at)
        return not compiled and tracing_s is None

    def add_light(self, step: Step, batch: object) -> float | None:
        """Like `add`, for a step of light mode. Returns the time that it spent compiling."""
        own = self._steps.of["train"]
        compile_s = 0.0
        if step.is_slow and (compiled := self._compiled("train", batch)):
            compile_s = self._set_compile_apart(step, compiled)
            self._latest = None
        else:
            own.longest_gap_s = max(own.longest_gap_s, step.since_progress_s)
        if self._event_is_due(step.ended_at, _MAX_LIGHT_EVENT_GAP_S):
            self._record_event(step.ended_at)
        return compile_s

    def next_event(self) -> tuple[float, float] | None:
        """The time, and the count of batches, after which a step needs the next event.

        None while every step needs a look.
        """
        if self._latest is None or self._steps.done["train"] <= _FIRST_STEPS:
            return None
        return self._latest.at + _MAX_EVENT_GAP_S, self._batches_until_event

    def pause(self) -> None:
        """Training steps stop here, for validation or the epoch's end."""
        if self._lone_start and self._latest:
            batches = self._batches_at_latest - self._batches_at_lone_start
            self._pending_steps.add(self._lone_start, self._latest, batches)
        if self._latest and self._latest.event is None:
            if self._steps.batches > self._batches_at_latest:
                self._record_event(self._steps.ended_at)
            # With no events, the host's clock is right once the framework has drained the stream.
            stream = self._timer.stream
            if self._latest.event is None and self._pending_steps and stream.is_idle():
                self._pending_steps.move_end(self._latest, Timestamp(clock.now(), None, stream))
        self._latest = None
        self._lone_start = None
        self._is_paused = True

    def validation_begin(self) -> None:
        self._validations += 1
        self._validation_start = Timestamp.record(self._timer.stream, clock.now())
        self._validation_paused_s = 0.0

    def validation_end(self) -> None:
        if start := self._validation_start:
            end = Timestamp.record(self._timer.stream, clock.now())
            self._pending_validations.add(start, end, self._validation_paused_s)
            self._pending_validations.resolve_if_many()
            self._validation_start = None

    def take(self) -> StepTimes | None:
        """Returns what has been measured since the last call."""
        self._pending_steps.resolve()
        self._pending_validations.resolve()
        times, self._times = self._times, StepTimes()
        times.steps = self._steps.batches - self._taken_batches
        times.epoch_starts = self._steps.epoch_starts - self._taken_epoch_starts
        self._taken_batches = self._steps.batches
        self._taken_epoch_starts = self._steps.epoch_starts
        return times

    def forget_pending(self) -> None:
        self._pending_steps.clear()
        self._pending_validations.clear()

    def forget_open(self) -> None:
        """Drops the spans that have begun, and those that the device has yet to finish."""
        self._latest = None
        self._lone_start = None
        self._validation_start = None
        self.forget_pending()

    def close(self) -> None:
        self.forget_open()
        self._backlog.clear()

    def _set_compile_apart(self, step: Step, compiled: Compile) -> float:
        typical_s = self._steps.of[step.mode].typical_s
        if typical_s is None and compiled.seconds is not None:
            extra_s = min(compiled.seconds, step.seconds)
        else:
            extra_s = max(step.seconds - (typical_s or 0), 0)
        if compiled.cause == "cudnn-autotune":
            self._has_tuned = True
            extra_s = max(extra_s - self._wait_for_backlog_s(step), 0)
        add_compile(self._times.compiles, Compile(compiled.cause, extra_s, 1, compiled.detail))
        self._set_apart(step, extra_s, traced=False)
        return extra_s

    def _wait_for_backlog_s(self, step: Step) -> float:
        """For how long a step that waited for the GPU was held up by earlier steps' work."""
        cleared_at = self._backlog.cleared_at(self._steps_before())
        return 0 if cleared_at is None else max(cleared_at - (step.ended_at - step.seconds), 0)

    def _steps_before(self) -> int:
        """The steps of either mode before the one that has just ended."""
        return sum(self._steps.done.values()) - 1

    def _set_trace_apart(self, step: Step, tracing_s: float, excess_s: float) -> None:
        typical_s = self._steps.of[step.mode].typical_s
        if typical_s is None:
            # If each validation is one step, all are traced, and that is mostly its own work.
            is_lone = step.mode == "validation" and step.number == self._validations > 1
            typical_s = step.seconds if is_lone else 0
        extra_s = max(step.seconds - typical_s - excess_s, min(tracing_s, step.seconds), 0)
        self._times.traced_s += extra_s
        self._set_apart(step, extra_s, traced=True)

    def _set_apart(self, step: Step, extra_s: float, traced: bool) -> None:
        """Counts the step as a typical one, and keeps the rest of its time out of the timings."""
        self._steps.of[step.mode].in_step.seconds -= extra_s
        self._times.pauses.append(Pause(step.ended_at - extra_s, step.ended_at, traced))
        self._validation_paused_s += extra_s

    @property
    def _batches_until_event(self) -> float:
        timed = self._batches_at_latest - self._batches_at_pause
        return self._batches_at_latest + _EVENT_GAP_SHARE * timed

    def _event_is_due(self, now: float, max_gap_s: float) -> bool:
        if self._latest is None or self._steps.batches > self._batches_until_event:
            return True
        return now - self._latest.at > max_gap_s

    def _record_event(self, at: float) -> None:
        timestamp = Timestamp.record(self._timer.stream, at)
        batches = self._steps.batches
        if self._latest:
            self._lone_start = None
            self._pending_steps.resolve_if_many()
            self._pending_steps.add(self._latest, timestamp, batches - self._batches_at_latest)
        else:
            self._batches_at_pause = batches
        self._latest = timestamp
        self._batches_at_latest = batches

    def _add_steps(self, batches: int, seconds: float) -> None:
        self._times.timed_steps += batches
        self._times.timed_s += seconds

    def _add_validation(self, paused_s: float, seconds: float) -> None:
        self._times.validations += 1
        self._times.validation_s += max(seconds - paused_s, 0)
