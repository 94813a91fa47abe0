"""The end of an epoch: the leader collects each rank's figures, and hands back the job's."""

import math
from collections import Counter
from collections.abc import Callable

from ..outputs.metrics import Metrics
from ..records.job import Figures
from ..records.units import coverage
from ..runtime import clock
from . import metrics as job
from .single_process import Combined
from .store_client import StoreClient
from .store_keys import Peer

# Ranks that step together end an epoch within milliseconds of each other.
PATIENCE_S = 2.0
_BACK_OFF = 4


class EpochMetricsExchange:
    """A rank that lets the others down once is not waited for in the next 4 epochs, then 16, and
    so on. One that has never been heard from is waited for only once.
    """

    def __init__(self, wire: StoreClient, world_size: int, each: bool) -> None:
        self._wire = wire
        self._world_size = world_size
        self._each = each
        self._turn = (0, 0)
        self._misses: Counter[int] = Counter()
        self._excused_until: dict[int, int] = {}
        self._interim: tuple[Figures, Callable[[Combined], None], float] | None = None

    def next_epoch(self, metrics: Metrics) -> Figures:
        self.say_interim(overdue=True)
        self._turn = (self._turn[0] + 1, 0)
        return Figures(self._turn, metrics)

    def next_interim(self, metrics: Metrics) -> Figures:
        self.say_interim(overdue=True)
        self._turn = (self._turn[0], self._turn[1] + 1)
        return Figures(self._turn, metrics)

    def lead(self, own: Figures) -> Combined:
        wire = self._wire

        def has_come(peer: Peer | None) -> bool:
            return bool(peer and (_has(peer, own) or peer.status.standing.outcome))

        awaited = [r for r in range(self._world_size) if r != wire.rank and self._awaits(r)]
        wire.wait(lambda: all(has_come(wire.peers.get(rank)) for rank in awaited), PATIENCE_S)
        for rank in awaited:
            if not has_come(wire.peers.get(rank)):
                self._missed(rank)
        combined = self._combine(own)
        wire.publish("answer", Figures(own.turn, job.shared(combined.logged, self._world_size)))
        return combined

    def follow(self, own: Figures, needs_answer: bool) -> Combined:
        """Callbacks act on the metrics, and strand a rank unless all ranks see the same."""
        wire = self._wire
        leader = wire.orders.leader if wire.orders else 0
        if needs_answer and self._turn[0] >= self._excused_until.get(leader, 0):
            # The leader may itself be waiting for a rank.
            wire.wait(lambda: wire.answer and wire.answer.turn >= own.turn, PATIENCE_S + 1)
            if wire.answer and wire.answer.turn == own.turn:
                return Combined(own.metrics, wire.answer.metrics)
            self._missed(leader)
        # With a key missing, a callback would skip a collective that the other ranks make.
        alone = job.job_metrics({wire.rank: own.metrics}, self._world_size, self._each)
        return Combined(own.metrics, {k: math.nan if v is None else v for k, v in alone.items()})

    def hold_interim(self, own: Figures, say: Callable[[Combined], None]) -> None:
        """Each rank has its own clock for these, so the others' come up to a few steps later."""
        step_s = (own.metrics.get("gpu/step_ms") or 0) / 1e3
        self._interim = (own, say, clock.now() + PATIENCE_S + 2 * step_s)

    def say_interim(self, overdue: bool = False) -> None:
        if held := self._interim:
            own, say, deadline = held
            complete = all(_has(peer, own) for peer in self._wire.peers.values())
            if (complete or overdue or clock.now() > deadline) and held is self._interim:
                self._interim = None
                say(self._combine(own))

    def gave_up_on(self, rank: int) -> bool:
        return rank not in self._wire.peers and self._misses[rank] > 0

    def _awaits(self, rank: int) -> bool:
        return self._turn[0] >= self._excused_until.get(rank, 0) and not self.gave_up_on(rank)

    def _missed(self, rank: int) -> None:
        self._misses[rank] += 1
        self._excused_until[rank] = self._turn[0] + 1 + _BACK_OFF ** self._misses[rank]

    def _combine(self, own: Figures) -> Combined:
        by_rank = {self._wire.rank: own.metrics}
        for rank, peer in self._wire.peers.items():
            figures = peer.figures
            # An interim line may use a neighbouring stretch of the same epoch.
            near = figures and own.turn[1] and figures.turn[1] and figures.turn[0] == own.turn[0]
            if figures and (near or figures.turn == own.turn):
                by_rank[rank] = figures.metrics
        metrics = job.job_metrics(by_rank, self._world_size, self._each)
        utils = {f"rank {r}": by_rank[r].get("gpu/util_pct") for r in sorted(by_rank)}
        covered = coverage(len(by_rank), self._world_size)
        return Combined(metrics, metrics, job.lowest_note(utils), covered)


def _has(peer: Peer, own: Figures) -> bool:
    return peer.figures is not None and peer.figures.turn >= own.turn
