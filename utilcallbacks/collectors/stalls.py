"""Notices that steps have stopped finishing, while the run still hangs."""

from ..hardware.sampler import GpuSampler
from ..records.events import Stall
from ..records.thresholds import LIMITS
from ..runtime import clock
from .phases import Phase, PhaseTimer
from .stack_places import Stacks
from .steps import Steps


class Watchdog:
    """Checked from the watcher's thread."""

    def __init__(
        self,
        timeout: float | None,
        timer: PhaseTimer,
        steps: Steps,
        stacks: Stacks,
        sampler: GpuSampler,
    ) -> None:
        self._timeout = timeout
        self._timer = timer
        self._steps = steps
        self._stacks = stacks
        self._sampler = sampler
        self._excused_at = self._reported = 0.0

    @property
    def longest_gap_s(self) -> float:
        """Between two checks. Slow work is excused only up to the last check that saw it."""
        return (self._timeout or LIMITS.stall_least_s) / 5

    def check(self) -> Stall | None:
        """A stall, once for each time that the run stops."""
        now = clock.now()
        steps = self._steps
        phase = self._timer.current
        progress_at = steps.progress_at
        if progress_at == self._reported:
            return None
        limit = self._limit(phase)
        patient = self._is_rightly_slow(phase)
        if not patient and now - progress_at < limit / 2:
            return None
        site, inside, busy_elsewhere = (
            (None, None, False) if patient else self._stacks.whereabouts()
        )
        if (patient or busy_elsewhere) and now - progress_at < max(limit, LIMITS.stall_patient_s):
            self._excused_at = now
        if now - max(progress_at, self._excused_at) < limit:
            return None
        if patient:
            site, inside, _ = self._stacks.whereabouts()
        self._reported = progress_at
        name = "validation" if (phase.kind, phase.mode) == ("step", "validation") else phase.kind
        util = self._sampler.recent_util_pct(min(limit / 2, 5))
        return Stall(round(now - progress_at, 1), steps.done["train"], name, site, inside, util)

    def _is_rightly_slow(self, phase: Phase) -> bool:
        steps = self._steps
        mode = self._timer.mode
        fetching = phase.kind in ("input", "epoch-start")
        if fetching and self._timeout is not None:
            return False
        sums_up = mode == "validation" and not fetching and phase.kind != "step"
        # A first step compiles, in training and in validation alike.
        return phase.kind == "checkpoint" or sums_up or not steps.done[mode]

    def _limit(self, phase: Phase) -> float:
        steps = self._steps
        if self._timeout is None:
            longest_s = max(map(steps.longest_s, steps.done))
            usual = max(LIMITS.stall_least_s, LIMITS.stall_factor * longest_s)
            # A callback may sample from the model or upload it, which no step's length foretells.
            return usual * (LIMITS.stall_factor if phase.kind in ("callback", "logging") else 1)
        # Validation steps may always have been longer than the user allowed for training.
        usual = 2 * steps.longest_s("validation") if self._timer.mode == "validation" else 0
        return max(self._timeout, usual)
