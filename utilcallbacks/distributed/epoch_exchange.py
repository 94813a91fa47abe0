"""The end of an epoch: the leader collects each rank's metrics, and hands back the job's."""

import math
from collections.abc import Callable

from ..outputs.metrics import Metrics
from ..records.events import busy_pct
from ..records.job import MetricsMessage
from ..records.units import coverage
from ..runtime import clock
from ..runtime.backoff import Backoff
from .metrics import job_metrics, lowest_note, shared
from .single_process import Combined
from .store_client import StoreClient
from .store_keys import Peer

# Ranks that step together end an epoch within milliseconds of each other.
TIMEOUT_S = 2.0
_BACK_OFF = 4


class EpochMetricsExchange:
    """Combines the ranks' metrics for each epoch and interim line, within a bounded wait.

    A rank that misses an epoch is not waited for in the next 4, then 16, and so on. One that has
    never been heard from is waited for only once. It belongs to the training thread, but for the
    held interim line, which goes with the run's lock.
    """

    def __init__(self, client: StoreClient, world_size: int, per_rank: bool) -> None:
        self._client = client
        self._world_size = world_size
        self._per_rank = per_rank
        self._turn = (0, 0)  # the epoch, and the interim line within it
        self._backoffs: dict[int, Backoff] = {}  # of the ranks that have missed an epoch
        self._excused_until: dict[int, float] = {}
        self._interim: tuple[MetricsMessage, Callable[[Combined], None], float] | None = None

    def next_epoch(self, metrics: Metrics) -> MetricsMessage:
        self._turn = (self._turn[0] + 1, 0)
        return MetricsMessage(self._turn, metrics)

    def next_interim(self, metrics: Metrics) -> MetricsMessage:
        self._turn = (self._turn[0], self._turn[1] + 1)
        return MetricsMessage(self._turn, metrics)

    def lead(self, own: MetricsMessage) -> Combined:
        """Waits for the other ranks' metrics, combines them, and sends the result back."""
        client = self._client

        def has_come(peer: Peer | None) -> bool:
            return bool(peer and (_has_sent(peer, own) or peer.status.standing.outcome))

        awaited = [r for r in range(self._world_size) if r != client.rank and self._awaits(r)]
        client.wait(lambda: all(has_come(client.peers.get(rank)) for rank in awaited), TIMEOUT_S)
        for rank in awaited:
            if not has_come(client.peers.get(rank)):
                self._missed(rank)
        combined = self._combine(own)
        client.publish(
            "answer", MetricsMessage(own.turn, shared(combined.logged, self._world_size))
        )
        return combined

    def follow(self, own: MetricsMessage) -> Combined:
        """Returns this rank's metrics, with the leader's result for the framework.

        Callbacks act on the metrics, and strand a rank unless all ranks see the same.
        """
        client = self._client
        leader = client.orders.leader if client.orders else 0
        if self._turn[0] >= self._excused_until.get(leader, 0):
            # The leader may itself be waiting for a rank.
            client.wait(lambda: client.answer and client.answer.turn >= own.turn, TIMEOUT_S + 1)
            if client.answer and client.answer.turn == own.turn:
                return Combined(own.metrics, client.answer.metrics)
            self._missed(leader)
        # With a key missing, a callback would skip a collective that the other ranks make.
        alone = job_metrics({client.rank: own.metrics}, self._world_size, self._per_rank)
        return Combined(own.metrics, {k: math.nan if v is None else v for k, v in alone.items()})

    def hold_interim(self, own: MetricsMessage, log: Callable[[Combined], None]) -> None:
        """Keeps an interim line until the others' metrics come, up to a few steps later."""
        step_s = (own.metrics.get("gpu/step_ms") or 0) / 1e3
        self._interim = (own, log, clock.now() + TIMEOUT_S + 2 * step_s)

    def log_held_interim(self, overdue: bool) -> None:
        """Logs the held line if it is complete, or has waited long enough."""
        if held := self._interim:
            own, log, deadline = held
            complete = all(_has_sent(peer, own) for peer in self._client.peers.values())
            if complete or overdue or clock.now() > deadline:
                self._interim = None
                log(self._combine(own))

    def gave_up_on(self, rank: int) -> bool:
        """Another rank leads only once it has waited for rank 0."""
        was_awaited = rank in self._backoffs or (rank == 0 and self._client.rank != 0)
        return was_awaited and rank not in self._client.peers

    def _awaits(self, rank: int) -> bool:
        return self._turn[0] >= self._excused_until.get(rank, 0) and not self.gave_up_on(rank)

    def _missed(self, rank: int) -> None:
        backoff = self._backoffs.setdefault(rank, Backoff(first=_BACK_OFF, factor=_BACK_OFF))
        self._excused_until[rank] = self._turn[0] + 1 + backoff.advance()

    def _combine(self, own: MetricsMessage) -> Combined:
        by_rank = {self._client.rank: own.metrics}
        for rank, peer in self._client.peers.items():
            figures = peer.figures
            # An interim line may use a neighbouring stretch of the same epoch.
            near = figures and own.turn[1] and figures.turn[1] and figures.turn[0] == own.turn[0]
            if figures and (near or figures.turn == own.turn):
                by_rank[rank] = figures.metrics
        metrics = job_metrics(by_rank, self._world_size, self._per_rank)
        utils = {f"rank {r}": busy_pct(by_rank[r]) for r in sorted(by_rank)}
        covered = coverage(len(by_rank), self._world_size)
        others = [peer.status.standing for peer in self._client.peers.values()]
        return Combined(
            recorded=metrics,
            logged=metrics,
            util_note=lowest_note(utils),
            coverage=covered,
            peak_is_lower_bound=any(rank.peak_is_lower_bound for rank in others),
            ops_not_counted=next(filter(None, (rank.ops_not_counted for rank in others)), None),
        )


def _has_sent(peer: Peer, own: MetricsMessage) -> bool:
    return peer.figures is not None and peer.figures.turn >= own.turn
