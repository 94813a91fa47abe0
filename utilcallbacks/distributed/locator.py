"""Where this rank's training thread is, for the rank that has to tell who holds up whom."""

from ..collectors.phases import PhaseTimer
from ..collectors.stack_places import Stacks
from ..collectors.steps import Steps
from ..hardware.sampler import GpuSampler
from ..records.events import Stall
from ..records.job import IN_A_COLLECTIVE, Whereabouts
from ..runtime import clock
from .collective_timer import CollectiveTimer

_SPINNING_PCT = 90


class Locator:
    """Used from any thread."""

    def __init__(
        self, timer: PhaseTimer, steps: Steps, stacks: Stacks, sampler: GpuSampler
    ) -> None:
        self.timer = timer
        self.steps = steps
        self._stacks = stacks
        self._sampler = sampler

    def now(self, stopwatch: CollectiveTimer) -> Whereabouts:
        steps = self.steps
        phase = self.timer.current
        site, inside, slow_work = self._stacks.whereabouts()
        idle_s = clock.now() - steps.progress_at
        util = self._sampler.recent_util_pct(min(max(idle_s / 2, 0.5), 5))
        name = "validation" if (phase.kind, phase.mode) == ("step", "validation") else phase.kind
        # NCCL lets the host go on to its next read, and keeps the GPU spinning.
        waiting = bool(stopwatch.inside or (stopwatch.entered and (util or 0) >= _SPINNING_PCT))
        inside = IN_A_COLLECTIVE if stopwatch.inside else inside
        return Whereabouts(
            Stall(round(idle_s, 1), steps.done["train"], name, site, inside, util),
            stopwatch.entered,
            waiting,
            slow_work or phase.kind == "checkpoint" or not steps.done[self.timer.mode],
        )
