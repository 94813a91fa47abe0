"""Says where this rank's training thread is, for the rank that has to tell who holds up whom."""

from ..collectors.phases import PhaseTimer
from ..collectors.stack_places import StackReader
from ..collectors.stalls import stall_phase
from ..collectors.steps import StepCounter
from ..hardware.sampler import GpuSampler
from ..records.events import Stall
from ..records.job import IN_A_COLLECTIVE, RankPosition
from ..runtime import clock
from ..runtime.backoff import share_of
from .collective_timer import CollectiveTimer

_SPINNING_PCT = 90


class Locator:
    """Reads the collectors, and changes nothing, so any thread may use it."""

    def __init__(
        self, timer: PhaseTimer, steps: StepCounter, reader: StackReader, sampler: GpuSampler
    ) -> None:
        self._timer = timer
        self._steps = steps
        self._reader = reader
        self._sampler = sampler

    @property
    def steps_done(self) -> int:
        return self._steps.done["train"]

    def locate(self, collectives: CollectiveTimer) -> RankPosition:
        phase = self._timer.current
        location = self._reader.locate()
        stopped_s = clock.now() - self._steps.progress_at
        util_pct = self._sampler.recent_util_pct(share_of(stopped_s, 0.5, shortest=0.5, longest=5))
        # NCCL lets the host go on to its next read, and keeps the GPU spinning.
        spins = collectives.entered > 0 and (util_pct or 0) >= _SPINNING_PCT
        in_first_step = not self._steps.done[self._timer.mode]
        return RankPosition(
            stall=Stall(
                seconds=round(stopped_s, 1),
                step=self.steps_done,
                phase=stall_phase(phase),
                site=location.site,
                inside=IN_A_COLLECTIVE if collectives.inside else location.inside,
                util_pct=util_pct,
            ),
            collectives=collectives.entered,
            waiting=collectives.inside > 0 or spins,
            excused=location.compiles_or_saves or phase.kind == "checkpoint" or in_first_step,
        )
