"""Notices that steps have stopped finishing, while the run still hangs."""

from collections.abc import Callable

from ..hardware.sampler import GpuSampler
from ..records.events import Stall
from ..records.thresholds import LIMITS
from ..runtime import clock
from .native_compile import NativeCompile
from .phases import Phase, PhaseTimer
from .stack_places import StackReader
from .steps import StepCounter

_CHECKS_IN_A_TIMEOUT = 5
_MAX_UTILIZATION_S = 5.0
_RECENT_S = 0.5
# A callback may sample from the model or upload it, which no step's length foretells.
_MAY_TAKE_LONGER = ("callback", "logging")
_AT_WORK_PCT = 50  # well above what a display takes


class StallDetector:
    """The watchdog. It belongs to the watcher's thread.

    `timeout` is the user's `stall_timeout`. Without one, the limit follows the longest step.
    """

    def __init__(
        self,
        timeout: float | None,
        timer: PhaseTimer,
        steps: StepCounter,
        reader: StackReader,
        sampler: GpuSampler,
    ) -> None:
        self._timeout = timeout
        self._timer = timer
        self._steps = steps
        self._reader = reader
        self._sampler = sampler
        self._native_compile = NativeCompile()
        self._excused_at = 0.0
        self._in_callback_at = 0.0
        self._reported_at = 0.0

    @property
    def longest_gap_s(self) -> float:
        """The most time between two checks, as slow work is excused only up to the last one."""
        return (self._timeout or LIMITS.min_stall_s) / _CHECKS_IN_A_TIMEOUT

    def check(self) -> Stall | None:
        """Returns a stall, once for each time that the run stops."""
        now = clock.now()
        phase = self._timer.locate()
        progress_at = self._steps.progress_at
        self._native_compile.read_cpu()
        if progress_at == self._reported_at:
            return None
        stopped_s = now - progress_at
        if phase.kind in _MAY_TAKE_LONGER and self._timeout is None:
            self._in_callback_at = now
        elif self._in_callback_at > progress_at:  # the rest of the step has its own time
            self._excused_at = max(self._excused_at, self._in_callback_at)
        limit_s = self._limit_s(phase)
        may_be_slow = self._may_be_slow(phase)
        if not may_be_slow and stopped_s < limit_s / 2:
            return None
        location = None if may_be_slow else self._reader.locate()
        util_pct = self._sampler.recent_util_pct(min(limit_s / 2, _MAX_UTILIZATION_S))
        excusable = (
            location is None
            or location.compiles_or_saves
            or self._native_compile.is_under_way(self._reader.snapshot(), util_pct)
        )
        if excusable and stopped_s < max(limit_s, LIMITS.max_excused_stall_s):
            self._excused_at = now
        if now - max(progress_at, self._excused_at) < limit_s:
            return None
        location = location or self._reader.locate()
        self._reported_at = progress_at
        return Stall(
            seconds=round(stopped_s, 1),
            step=self._steps.done["train"],
            phase=stall_phase(phase),
            site=location.site,
            inside=location.inside,
            util_pct=util_pct,
        )

    def _may_be_slow(self, phase: Phase) -> bool:
        """Whether the loop is at a point that can rightly take minutes."""
        mode = self._timer.mode
        fetching = phase.kind in ("input", "epoch-start")
        if fetching and self._timeout is not None:
            return False
        sums_up_validation = mode == "validation" and not fetching and phase.kind != "step"
        # A first step compiles, in training and in validation alike.
        return phase.kind == "checkpoint" or sums_up_validation or not self._steps.done[mode]

    def _limit_s(self, phase: Phase) -> float:
        steps = self._steps.of
        if self._timeout is None:
            longest_s = max(own.longest_gap_s for own in steps.values())
            usual_s = max(LIMITS.min_stall_s, LIMITS.stall_factor * longest_s)
            return usual_s * (LIMITS.stall_factor if phase.kind in _MAY_TAKE_LONGER else 1)
        if self._timer.mode == "validation":
            # Its steps may always have been longer than the user allowed for training's.
            return max(self._timeout, 2 * steps["validation"].longest_gap_s)
        return self._timeout


class StallExemption:
    """Keeps work that finishes no step, such as unwrapped validation, from reading as a stall.

    While `applies()`, a change in the training thread's stack is progress. Standing still is
    excused for a long while too; under the user's own `timeout`, only if the GPU is at work.
    It belongs to the watcher's thread.
    """

    def __init__(
        self,
        applies: Callable[[], bool],
        timeout: float | None,
        timer: PhaseTimer,
        steps: StepCounter,
        reader: StackReader,
        sampler: GpuSampler,
    ) -> None:
        self._applies = applies
        self._sampler = sampler
        self._timeout = timeout
        self._timer = timer
        self._steps = steps
        self._reader = reader
        self._gpu_is_idle: Callable[[], bool | None] | None = None
        self._stack: object = None
        self._moved_at = clock.now()

    def check(self) -> None:
        """Counts such work as progress. Call it before each check of the watchdog."""
        now = clock.now()
        if self._timer.locate().kind not in ("loop", "step") or not self._applies():
            self._stack = None
        elif (stack := self._reader.snapshot()) != self._stack:
            self._stack = stack
            self._moved_at = now
            self._steps.note_other_work(now)
        elif now - self._moved_at < LIMITS.max_excused_stall_s and self._may_stand_still():
            self._steps.note_other_work(now)

    def _may_stand_still(self) -> bool:
        if self._timeout is None:
            return True
        self._gpu_is_idle = self._gpu_is_idle or self._timer.stream.idle_query()
        is_idle = self._gpu_is_idle()
        if is_idle is None:  # there is no stream to ask, as on MPS
            return (self._sampler.recent_util_pct(_RECENT_S) or 0) >= _AT_WORK_PCT
        return not is_idle


def stall_phase(phase: Phase) -> str:
    """The value of `Stall.phase`, which tells validation's steps from training's."""
    return "validation" if (phase.kind, phase.mode) == ("step", "validation") else phase.kind
