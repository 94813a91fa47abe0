"""Counts steps, and tells routine ones from those that need a closer look."""

import math
from typing import NamedTuple

from ..records.base import Mode
from ..runtime import clock
from .phases import Phase, PhaseTimer

_MIN_COMPILE_S = 0.010  # so only a step that is this much longer than usual may hold a compile
_NEWEST_WEIGHT = 0.3


class Step(NamedTuple):
    """A step that has just ended, and was not routine."""

    mode: Mode
    number: int  # from 1, among those of its mode
    ended_at: float
    seconds: float  # on the host
    since_progress_s: float
    is_slow: bool


class ModeSteps:
    """The phases of training's steps or of validation's, and how long those steps take."""

    __slots__ = ("between", "excess_s", "in_step", "input", "longest_gap_s", "typical_s")

    def __init__(self, timer: PhaseTimer, mode: Mode) -> None:
        self.in_step = timer.phase("step", mode)
        self.between = timer.phase("loop", mode)
        self.input = timer.phase("input", mode)
        self.typical_s: float | None = None
        self.longest_gap_s = 0.0  # between two steps' ends, routine ones aside
        # How much longer than is typical the latest `Step` took. 0 if it compiled or was traced.
        self.excess_s = 0.0

    def add_ordinary(self, seconds: float) -> None:
        """Learns from a `Step` that neither compiled nor was traced."""
        self.excess_s = seconds - (self.typical_s or seconds)
        self.add_routine(seconds)

    def add_routine(self, seconds: float) -> None:
        typical = seconds if self.typical_s is None else self.typical_s
        self.typical_s = (1 - _NEWEST_WEIGHT) * typical + _NEWEST_WEIGHT * seconds
        waits = self.in_step.waits  # a record gives a step's longest time in place of a wait
        if seconds > waits.longest_s:
            waits.longest_s = seconds


class StepCounter:
    """The part of the monitor that runs in every step. It is not guarded, and does only arithmetic.

    A step's own work empties the processor's caches, so each object touched after it costs about a
    microsecond. Most steps are therefore routine: they are counted here, and that is all.
    Other threads may read its attributes.
    """

    def __init__(self, timer: PhaseTimer) -> None:
        self.done: dict[Mode, int] = {"train": 0, "validation": 0}
        self.batches = 0  # of training, which are more than its steps if those are fused
        self.epoch_starts = 0
        self.of = {mode: ModeSteps(timer, mode) for mode in self.done}
        # The phase of the next fetch. The first fetch of an epoch is part of the epoch's start.
        self.fetches: dict[Mode, Phase] = {mode: own.input for mode, own in self.of.items()}
        self.routine: float = 0  # how many of the next steps are expected to be
        self.ended_at = clock.now()
        self.slow_gap_s = math.inf  # between two steps' ends, from which it counts in `slow_s`
        self.slow_s = 0.0
        self._seen_working_at = self.ended_at  # the one attribute that the watcher's thread writes
        self._timer = timer
        self._epoch_start = timer.phase("epoch-start")
        self._step_s_before = 0.0
        self._routine_until = 0.0
        self._routine_batches = 0.0

    @property
    def progress_at(self) -> float:
        """When the last step ended, or the loop was last seen at other work that it has to do."""
        return max(self.ended_at, self._seen_working_at)

    def note_other_work(self, now: float) -> None:
        """Counts as progress, though no step has ended. Called on the watcher's thread."""
        self._seen_working_at = now

    def epoch_begin(self) -> None:
        self.epoch_starts += 1
        self.routine = 0
        self.fetches["train"] = self._epoch_start
        self._timer.set_base(self._epoch_start)

    def begin(self, mode: Mode) -> None:
        phase = self.of[mode].in_step
        self._step_s_before = phase.seconds
        self._timer.set_base(phase)

    def end(self, mode: Mode, batches: int) -> Step | None:
        """Ends the open step. Returns None if it was routine."""
        own = self.of[mode]
        now = self._timer.set_base(own.between)
        seconds = own.in_step.seconds - self._step_s_before
        self.done[mode] += 1
        if mode == "train":
            self.batches += batches
        if now - self.ended_at > self.slow_gap_s:
            self.slow_s += now - self.ended_at
        is_slow = seconds > (own.typical_s or 0) + _MIN_COMPILE_S
        nothing_due = now < self._routine_until and self.batches <= self._routine_batches
        if self.routine and nothing_due and not is_slow:
            self.ended_at = now
            self.routine -= 1
            own.add_routine(seconds)
            return None
        own.excess_s = 0
        since_progress_s = now - self.progress_at
        self.ended_at = now
        self.routine = 0
        self.fetches[mode] = own.input
        return Step(mode, self.done[mode], now, seconds, since_progress_s, is_slow)

    def expect_routine(self, *, steps: float, until: float, batches: float) -> None:
        """Nothing is due for this many `steps`, before the time `until`, or up to `batches`."""
        self.routine = max(steps, 0)
        self._routine_until = until
        self._routine_batches = batches

    def abandon(self, mode: Mode) -> None:
        """Leaves the open step uncounted, as it turned out to have no batch."""
        self._timer.set_base(self.of[mode].between)

    def pause(self) -> None:
        """Training steps stop here, for validation or the epoch's end."""
        self.routine = 0
        self.fetches["train"] = self.of["train"].input
        self._timer.set_base(self.of[self._timer.mode].between)
