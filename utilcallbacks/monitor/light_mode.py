"""Decides when a run is steady enough for its steps to be only counted.

A run goes through three stages. It is *unsettled* until its step time and utilization have held for
a while. In a *burst*, steps are measured in detail, which gives their profile. In *light* mode they
are only counted, until the next burst. Any change makes the run unsettled again.
"""

import math
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from itertools import pairwise
from typing import TypeVar

from ..analysis.run import Run
from ..collectors.levels import RunLevels
from ..collectors.light_steps import Due
from ..collectors.step_profile import StepProfile
from ..collectors.steps import Step
from ..records.thresholds import LIMITS
from ..runtime import clock, threads
from ..runtime.guard import Guard, Part
from ..runtime.patches import Patches
from .collectors import Collectors
from .tracing import StepTracing
from .windows import Windows

_Result = TypeVar("_Result")

_FIRST_BURST_AT_S = 15.0  # a shorter run is measured in detail throughout
_MIN_LEVEL_S = 1.0
_RECENT_S = 30.0  # in which the driver has to have answered
# The first burst after a change makes the profile, and later ones check it.
_PROFILE_S = 5.0
_PROFILE_STEPS = 40
_BURST_S = 0.25
_BURST_STEPS = 20
MIN_LIGHT_S = 60.0
_MIN_LIGHT_STEPS = 1200
_STACK_SAMPLES_A_PROFILE = 250  # the standard error of a share is then 0.03 at most
# A window is no use to the profile if the time after its last step is more than this share of it.
_MAX_STRAY_SHARE = 0.02
_MAX_SPOILT_WINDOWS = 3
_CHECK_EVERY_S = 0.5
_MEMORY_EVERY_S = 5.0


class _Stage(Enum):
    UNSETTLED = auto()
    BURST = auto()
    LIGHT = auto()


class LightMode:
    """Turns `LightSteps` on and off. It belongs to the training thread.

    Within the light stage, single steps are still measured in detail when something is due.

    Attributes:
        is_allowed: whether the integration can do without its hooks in each step.
        step_patches: those hooks, which are suspended meanwhile.
        memory_rises: whether more was in use after a step at each of the two latest readings.
    """

    def __init__(
        self, collectors: Collectors, windows: Windows, tracing: StepTracing, run: Run, guard: Guard
    ) -> None:
        self.is_allowed = False
        self._is_possible = threads.CAN_READ_OTHERS  # a pause is placed by the thread's stack
        self.step_patches = Patches()
        self.memory_rises = False
        self._memory_read_at = 0.0
        self._in_use_bytes: deque[int] = deque(maxlen=3)
        self._collectors = collectors
        self._light = collectors.light_steps
        self._steps = collectors.steps
        self._levels = RunLevels(collectors.steps, collectors.phases, collectors.sampler)
        self._windows = windows
        self._tracing = tracing
        self._run = run
        self._guard = guard
        self._stage = _Stage.UNSETTLED
        self._stage_ends = Due(at=clock.now() + _FIRST_BURST_AT_S, step=0)
        self._interrupted_at = 0.0
        self._spoilt_windows = 0  # of the burst
        self._has_profile = False
        self._detail_due = Due()
        self._light.on_due = self._on_due

    @property
    def is_settled(self) -> bool:
        return self._has_profile and Part.LIGHT_MODE not in self._guard.off

    @property
    def burst_ends_at(self) -> float:
        """The earliest end of the burst that is under way, if any."""
        return self._stage_ends.at if self._stage is _Stage.BURST else math.inf

    def after_step(self, step: Step, is_ordinary: bool) -> bool:
        """Follows a training step that was measured in detail. Returns whether a burst ended."""
        if not (self.is_allowed and self._is_possible) or self._windows.warm_up:
            return False
        if not is_ordinary:
            self._levels.leave_out()
        return bool(self._attempt(self._advance, step))

    def start_if_due(self, steps: float, until: float) -> None:
        """Nothing needs a detailed step for this many `steps`, or before the time `until`."""
        if self._stage is _Stage.LIGHT and steps >= 1 and self._is_possible:
            done = self._steps.done["train"]
            self._detail_due = Due(at=min(until, self._stage_ends.at), step=done + steps)
            self._attempt(self._start)

    def stop(self, within_step: bool = False) -> None:
        """Has the next step measured in detail."""
        if self._light.is_on:
            self.step_patches.resume()
            self._guard.always(Part.LIGHT_MODE, self._light.stop, within_step)
            self._light.is_on = False  # also if that failed
            self._collectors.stacks.count_from_now()

    def rule_out(self) -> None:
        """Has the rest of the run measured in detail."""
        self._is_possible = False
        self._guard.always(Part.LIGHT_MODE, self._unsettle)

    def end_run_of_steps(self) -> None:
        """Training steps stop here, for validation or the epoch's end."""
        self.stop()
        self._levels.leave_out()
        if self._light.is_profiling:
            self._attempt(self._interrupt_burst)

    def _attempt(self, function: Callable[..., _Result], *args: object) -> _Result | None:
        result = self._guard.run(Part.LIGHT_MODE, function, *args)
        if Part.LIGHT_MODE in self._guard.off:
            self.rule_out()
        return result

    # Steps in detail.

    def _advance(self, step: Step) -> bool:
        if self._has_changed():
            return False
        if self._stage is _Stage.BURST and not self._light.is_profiling:
            self._resume_burst()
        if step.ended_at < self._stage_ends.at or step.number < self._stage_ends.step:
            return False
        if self._stage is _Stage.BURST:
            self._end_burst()
            return True
        if not self._can_notice_changes():
            self._unsettle(wait_s=_RECENT_S)
        elif self._levels.learnt_s >= _MIN_LEVEL_S:
            self._begin_burst()
        return False

    def _can_notice_changes(self) -> bool:
        """On a GPU, that takes the driver's utilization."""
        run = self._run
        is_read = self._collectors.sampler.recent_util_pct(_RECENT_S) is not None
        return (is_read and run.steady_util_pct is not None) or not run.on_gpu

    def _begin_burst(self) -> None:
        self._close_window()
        step_s = self._levels.step_s
        if not self._has_profile:
            self._levels.reset()  # so that they are the profile's, and later steps test it
            self._levels.add(learn=True)
        seconds, steps = (
            (_BURST_S, _BURST_STEPS) if self._has_profile else (_PROFILE_S, _PROFILE_STEPS)
        )
        self._stage = _Stage.BURST
        self._stage_ends = Due(at=clock.now() + seconds, step=self._steps.done["train"] + steps)
        self._light.is_profiling = True
        self._spoilt_windows = 0
        profile_s = max(_PROFILE_S, _PROFILE_STEPS * step_s)
        self._collectors.stacks.set_even_gap(profile_s / _STACK_SAMPLES_A_PROFILE)

    def _interrupt_burst(self) -> None:
        """Keeps what happens between two runs of steps out of the profile."""
        now = self._interrupted_at = clock.now()
        since_step_s = now - self._steps.ended_at - self._levels.step_s
        if since_step_s > _MAX_STRAY_SHARE * (now - self._windows.closed_at):
            self._light.is_profiling = False
            self._interrupted_at = self._windows.closed_at
            self._spoilt_windows += 1
        self._close_window()
        self._light.is_profiling = False

    def _resume_burst(self) -> None:
        if self._spoilt_windows > _MAX_SPOILT_WINDOWS:
            self._unsettle(wait_s=MIN_LIGHT_S)
            return
        self._close_window()
        self._light.is_profiling = True
        ends = self._stage_ends
        self._stage_ends = Due(at=ends.at + clock.now() - self._interrupted_at, step=ends.step + 1)

    def _end_burst(self) -> None:
        self._close_window()
        self._stop_profiling()
        if not self._light.profile.end_burst():
            self._unsettle()
            return
        light_s = max(MIN_LIGHT_S, _MIN_LIGHT_STEPS * self._levels.step_s)
        self._stage = _Stage.LIGHT
        self._stage_ends = Due(at=clock.now() + light_s, step=0)
        self._light.burst_at = self._stage_ends.at + 2 * self._levels.step_s
        self._has_profile = True
        self._collectors.sampler.set_sparse(True)

    def _stop_profiling(self) -> None:
        self._light.is_profiling = False
        self._collectors.stacks.set_even_gap(None)

    # Light steps.

    def _start(self) -> None:
        self._light.pause_s = self._levels.step_s + self._levels.min_departure_s
        if self._plan_check():
            self._steps.routine = 0
            self._light.start()
            self.step_patches.suspend()

    def _plan_check(self) -> bool:
        """Returns whether there can be one, which there cannot if step timing has failed."""
        event = self._collectors.step_times.next_event()
        if event:
            self._light.due = Due(
                at=min(clock.now() + _CHECK_EVERY_S, self._detail_due.at),
                step=self._detail_due.step,
                batch=event[1],
            )
        return bool(event)

    def _on_due(self, gap_s: float, batch: object) -> None:
        if not self._attempt(self._check, gap_s, batch):
            self.stop()

    def _check(self, gap_s: float, batch: object) -> bool:
        """Looks at the light steps since the last check. Returns whether more may follow."""
        light = self._light
        steps = self._steps
        if self._collectors.suspensions.have_occurred():
            self._levels.leave_out()
            return False
        own = steps.of["train"]
        excess_s = light.take_excess_s()
        is_last = steps.ended_at >= self._detail_due.at or steps.done["train"] >= light.due.step
        step = Step(
            mode="train",
            number=steps.done["train"],
            ended_at=steps.ended_at,
            seconds=(own.typical_s or 0) + max(min(gap_s - self._levels.step_s, excess_s), 0),
            since_progress_s=gap_s,
            is_slow=gap_s > steps.slow_gap_s,
        )
        if compile_s := self._collectors.step_times.add_light(step, batch):
            light.give(own.in_step, compile_s)
            self._levels.leave_out()
        elif step.seconds - (own.typical_s or 0) > self._levels.min_departure_s:
            light.place_pause(step.seconds - (own.typical_s or 0))
        if steps.ended_at - self._memory_read_at >= _MEMORY_EVERY_S:
            is_last |= self._memory_begins_to_rise()
        return not self._has_changed() and not is_last and self._plan_check()

    def _memory_begins_to_rise(self) -> bool:
        self._memory_read_at = self._steps.ended_at
        if reading := self._collectors.memory.read():
            self._in_use_bytes.append(reading.in_use_bytes)
        rises = [earlier < later for earlier, later in pairwise(self._in_use_bytes)]
        rose, self.memory_rises = self.memory_rises, rises == [True, True]
        return self.memory_rises and not rose

    # Changes.

    def _has_changed(self) -> bool:
        """Takes in the latest steps, and unsettles the run if they differ."""
        has_changed = self._levels.add(learn=not self._has_profile)
        if has_changed:
            # Steps stay detailed until the lost time is too small to mention, in case it recurs.
            self._unsettle(wait_s=self._levels.lost_s / LIMITS.mention_cost - _PROFILE_S)
        return has_changed

    def _unsettle(self, wait_s: float = 0) -> None:
        self.stop()
        if self._has_profile:
            self._close_window()  # while the profile is still that of its light steps
            self._collectors.stacks.restart()
            self._tracing.make_affordable()
        earlier = self._stage_ends.at if self._stage is _Stage.UNSETTLED else 0
        self._stage = _Stage.UNSETTLED
        self._stage_ends = Due(at=max(earlier, clock.now() + wait_s), step=0)
        self._has_profile = False
        self._stop_profiling()
        self._levels.reset()
        self._light.profile = StepProfile(self._collectors.phases.each_step)
        self._collectors.sampler.set_sparse(False)

    def _close_window(self) -> None:
        self._tracing.after_window(self._windows.close())
