"""Where this rank's training thread is, for the rank that has to tell who holds up whom."""

from time import perf_counter

from ...hardware.sampler import Sampler
from ...probes.stacks import Stacks
from ...records.events import Stall
from ...records.job import IN_A_COLLECTIVE, Whereabouts
from ..clock import Clock
from ..steps import Steps
from .stopwatch import Stopwatch

_SPINNING_PCT = 90


class Locator:
    """Used from any thread."""

    def __init__(self, clock: Clock, steps: Steps, stacks: Stacks, sampler: Sampler) -> None:
        self.clock, self.steps = clock, steps
        self._stacks, self._sampler = stacks, sampler

    def now(self, stopwatch: Stopwatch) -> Whereabouts:
        steps, phase = self.steps, self.clock.current
        site, inside, slow_work = self._stacks.whereabouts()
        idle_s = perf_counter() - steps.progress_at
        util = self._sampler.recent_util_pct(min(max(idle_s / 2, 0.5), 5))
        name = "validation" if (phase.kind, phase.mode) == ("step", "validation") else phase.kind
        # NCCL lets the host go on to its next read, and keeps the GPU spinning.
        waiting = bool(stopwatch.inside or (stopwatch.entered and (util or 0) >= _SPINNING_PCT))
        inside = IN_A_COLLECTIVE if stopwatch.inside else inside
        return Whereabouts(
            Stall(round(idle_s, 1), steps.done["train"], name, site, inside, util),
            stopwatch.entered,
            waiting,
            slow_work or phase.kind == "checkpoint" or not steps.done[self.clock.mode],
        )
