"""Counts the training steps of light mode, and accounts for their time afterwards."""

import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from ..analysis.totals import Totals
from ..records.timing import PhaseTime, Window
from ..runtime import clock
from .phases import Phase, PhaseTimer
from .step_profile import StepProfile
from .steps import StepCounter

# Steps that are slower than the profile's by more than this do something that it does not have.
_MAX_STRETCH = 0.05


class Due(NamedTuple):
    """The first step to reach any of these needs more than being counted."""

    at: float = math.inf
    step: float = math.inf
    batch: float = math.inf


class _Pause(NamedTuple):
    """Where a step that took far too long has been seen so far."""

    after_step: int
    seen_at: float
    seconds: dict[Phase, float]


class LightSteps:
    """While it `is_on`, an integration calls `count` after each training step, and nothing else.

    The time goes to `PhaseTimer.undivided`, and `complete` divides it as `profile` says.

    Attributes:
        on_due: is called with the gap and the batch of a step that is slow, or has reached `due`.
        pause_s: a step that has lasted this long is a pause, whose stacks are sampled.
        burst_at: by when the next burst will have begun, for which stacks are sampled too.
    """

    def __init__(self, steps: StepCounter, timer: PhaseTimer) -> None:
        self.is_on = False
        self.due = Due()
        self.on_due: Callable[[float, object], None] = lambda gap_s, batch: None
        self.pause_s = math.inf
        self.burst_at = math.inf
        self.profile = StepProfile(timer.each_step)
        self.is_profiling = False
        self._steps = steps
        self._timer = timer
        self._pause = _Pause(-1, 0, {})  # the latest, which the watcher's thread replaces
        self._batches_at_start = 0
        self._batches = 0  # since the last window
        self._checked = (0, 0.0)  # the batches and the undivided time at the last check

    def count(self, batch: object = None, batches: int = 1) -> None:
        """All that the monitor does in a step of light mode."""
        steps = self._steps
        due = self.due
        now = clock.now()
        gap_s = now - steps.ended_at
        steps.ended_at = now
        done = steps.done["train"] = steps.done["train"] + 1
        steps.batches += batches
        self._timer.boundaries += 2
        is_slow = gap_s > steps.slow_gap_s
        if is_slow:
            steps.slow_s += gap_s
        if is_slow or now >= due.at or done >= due.step or steps.batches > due.batch:
            self.on_due(gap_s, batch)

    def start(self) -> None:
        """Call it as a training step ends."""
        self._timer.set_base(self._timer.undivided)
        self._batches_at_start = self._steps.batches
        self._checked = (self._steps.batches, self._timer.undivided.seconds)
        self.is_on = True

    def stop(self, within_step: bool) -> None:
        """The time since the last step goes where it was seen, or else to the loop.

        A stack cannot tell a step from the loop, so `within_step` says if one has been cut short.
        """
        own = self._steps.of["train"]
        phase = self._seen_phase(self._steps.done["train"]) or own.between
        if phase is own.in_step and not within_step:
            phase = own.between
        since_step_s = min(clock.now() - self._steps.ended_at, self.take_excess_s())
        self.give(phase, max(since_step_s, 0))
        self._batches += self._steps.batches - self._batches_at_start
        self._timer.set_base(own.between)
        self.is_on = False

    def is_in_pause(self) -> bool:
        """Whether the open step is one. It notes where, and the watcher's thread calls it."""
        done = self._steps.done["train"]
        now = clock.now()
        if not self.is_on or now - self._steps.ended_at < self.pause_s:
            return False
        pause = self._pause
        if pause.after_step != done:
            pause = _Pause(done, self._steps.ended_at, {})
        phase = self._timer.locate()
        seconds = pause.seconds.get(phase, 0) + now - pause.seen_at
        is_undivided = phase.key in self._timer.each_step
        self._pause = _Pause(done, now, pause.seconds | ({phase: seconds} if is_undivided else {}))
        return True

    def take_excess_s(self) -> float:
        """Returns the undivided time since the last call, less what its steps usually take."""
        self._timer.catch_up()
        batches, seconds = self._checked
        self._checked = (self._steps.batches, self._timer.undivided.seconds)
        return self._checked[1] - seconds - self.profile.seconds_for(self._checked[0] - batches)

    def place_pause(self, seconds: float) -> None:
        """Gives the latest step's pause to the phase in which it was seen, or else to the step."""
        own = self._steps.of["train"]
        phase = self._seen_phase(self._steps.done["train"] - 1) or own.in_step
        self.give(phase, seconds)
        if phase is own.in_step:
            phase.waits.longest_s = max(phase.waits.longest_s, seconds + (own.typical_s or 0))
        else:
            phase.waits.add(seconds)

    def give(self, phase: Phase, seconds: float) -> None:
        """Takes time whose phase is known out of the undivided time."""
        phase.seconds += seconds
        self._timer.undivided.seconds -= seconds
        self._checked = (self._checked[0], self._checked[1] - seconds)

    def complete(self, window: Window) -> Window:
        """Returns a window that has just closed, with the time of its light steps divided."""
        if self.is_profiling:
            self.profile.add(window)
        batches, self._batches = self._batches, 0
        seconds, self._timer.undivided.seconds = self._timer.undivided.seconds, 0.0
        if seconds <= 0 or window.suspended_s:
            return window
        explained_s = min(seconds, (1 + _MAX_STRETCH) * self.profile.seconds_for(batches))
        rest = PhaseTime("loop", "train", seconds=round(seconds - explained_s, 6))
        both = Totals()
        both.add(window)
        both.add(self.profile.stand_in(batches, explained_s))
        both.add(Window(end_s=0, seconds=0, phases=(rest,)))
        return replace(
            window,
            phases=tuple(both.phases.values()),
            stacks=tuple(both.stacks.values()),
            unsampled_s=both.unsampled_s,
            light_s=round(seconds, 4),
        )

    def _seen_phase(self, after_step: int) -> Phase | None:
        """The phase in which a pause was mostly seen."""
        pause = self._pause
        seconds = pause.seconds if pause.after_step == after_step else {}
        return max(seconds, key=seconds.__getitem__, default=None)
