"""Notices when a run's step time or its GPU's utilization leaves the level that it had."""

import math
from typing import NamedTuple

from ..hardware.sampler import GpuSampler
from ..records.thresholds import LIMITS
from .phases import PhaseTimer
from .steps import StepCounter

# A departure of this share is taken for noise. A shared machine's speed swings by as much.
_STEP_SLACK = 0.2
_UTILIZATION_SLACK = 0.1
# What goes beyond that has to add up to this, which a hiccup or a filling queue does not.
_MIN_DEPARTURE_S = 0.4
_MIN_DEPARTURE_STEPS = 4
# Over this long most noise averages out, so what is enough for a warning is a change too.
_DRIFT_OVER_S = 10.0
_MAX_STEP_DRIFT = 0.10
_MAX_UTILIZATION_DRIFT = 0.08
# A step is slow if it takes twice the usual time, and this much more. A short profile has too few
# of those to stand for them, so they may take only this share of the time while the GPU has room.
_MIN_SLOW_S = 0.05
_MAX_SLOW_SHARE = 0.03
_DRIVER_LAG_S = 0.5  # so long after steps resume, a reading may still be of the pause
_MIN_READING_S = 1.0


class _Level:
    """The usual seconds for each unit of something, with a cumulative sum (CUSUM) test.

    Attributes:
        above_s, below_s: how far the latest stretches have departed from it, beyond the slack.
        drift: the mean departure in the latest `_DRIFT_OVER_S`, as a share.
    """

    def __init__(self, slack: float) -> None:
        self.usual_s = 0.0
        self.learnt_s = 0.0
        self.above_s = 0.0
        self.below_s = 0.0
        self.drift = 0.0
        self._slack = slack
        self._learnt_units = 0.0
        self._drift_s = 0.0
        self._drift_over_s = 0.0

    def add(self, units: float, seconds: float, over_s: float, learn: bool) -> None:
        """Compares a stretch with the level. Shares are of `over_s`."""
        if self._learnt_units:
            excess_s = seconds - units * self.usual_s
            self.above_s = max(self.above_s + excess_s - self._slack * over_s, 0)
            self.below_s = max(self.below_s - excess_s - self._slack * over_s, 0)
            self._drift_s += excess_s
            self._drift_over_s += over_s
        if self._drift_over_s >= _DRIFT_OVER_S:
            self.drift = self._drift_s / self._drift_over_s
            self._drift_s = self._drift_over_s = 0
        if learn and units:
            self._learnt_units += units
            self.learnt_s += seconds
            self.usual_s = self.learnt_s / self._learnt_units


class _Mark(NamedTuple):
    """The counts at the end of a step. Times leave out garbage collections."""

    steps: int
    at: float
    slow_s: float


class RunLevels:
    """Follows step time and utilization while training steps follow one another.

    Validation, the time between epochs, tracing, compiling and garbage collections are left out.

    Attributes:
        step_s: the usual time from one step's end to the next's, on the host.
        min_departure_s: the shortest pause that is a change.
    """

    def __init__(self, steps: StepCounter, timer: PhaseTimer, sampler: GpuSampler) -> None:
        self._steps = steps
        self._timer = timer
        self._sampler = sampler
        self._utilization_read_to = 0.0
        self.reset()

    def reset(self) -> None:
        """Forgets the levels, to learn them anew."""
        self.step_s = 0.0
        self.min_departure_s = _MIN_DEPARTURE_S
        self._step_time = _Level(_STEP_SLACK)
        self._busy_time = _Level(_UTILIZATION_SLACK)
        self._slow_above_s = 0.0
        self._steps.slow_gap_s = math.inf
        self._latest: _Mark | None = None

    def leave_out(self) -> None:
        """Leaves out the time from the latest `add` to the next."""
        self._latest = None

    def add(self, learn: bool) -> bool:
        """Takes in the steps since the last call, and returns whether the run has changed.

        With `learn`, they also set the levels.
        """
        counter = self._steps
        collecting_s = self._timer.interrupted_s
        now = _Mark(
            counter.done["train"], counter.ended_at - collecting_s, counter.slow_s - collecting_s
        )
        before, self._latest = self._latest, now
        if before is None:
            self._utilization_read_to = self._steps.ended_at + _DRIVER_LAG_S
            return False
        step = self._step_time
        busy = self._busy_time
        steps = now.steps - before.steps
        seconds = now.at - before.at
        step.add(steps, seconds, steps * self.step_s, learn)
        if busy.usual_s < LIMITS.sample_below_util:
            slow_s = max(now.slow_s - before.slow_s - self.step_s, 0)
            self._slow_above_s = max(self._slow_above_s + slow_s - _MAX_SLOW_SHARE * seconds, 0)
        self.step_s = step.usual_s
        self.min_departure_s = max(_MIN_DEPARTURE_S, _MIN_DEPARTURE_STEPS * self.step_s)
        counter.slow_gap_s = self.step_s + max(self.step_s, _MIN_SLOW_S)
        if counter.ended_at - self._utilization_read_to > _MIN_READING_S:
            self._add_utilization(learn)
        largest_s = max(self.lost_s, step.below_s, busy.above_s, busy.below_s)
        has_drifted = abs(step.drift) > _MAX_STEP_DRIFT or abs(busy.drift) > _MAX_UTILIZATION_DRIFT
        return largest_s > self.min_departure_s or has_drifted

    @property
    def learnt_s(self) -> float:
        return self._step_time.learnt_s

    @property
    def lost_s(self) -> float:
        """The time that the latest steps have taken beyond their usual time and its slack."""
        return max(self._step_time.above_s, self._slow_above_s)

    def _add_utilization(self, learn: bool) -> None:
        start = self._utilization_read_to
        end = self._sampler.known_until
        if end - start < _MIN_READING_S:
            return
        self._utilization_read_to = end
        if (pct := self._sampler.util_pct(start, end)) is not None:
            seconds = end - start
            self._busy_time.add(seconds, seconds * pct / 100, seconds, learn)
