"""One rank's part in a job: it sends its summaries, and leads or follows."""

import platform
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace
from typing_extensions import override

from ..collectors.phases import PhaseTimer
from ..outputs.metrics import Metrics
from ..records.events import Stall, Start
from ..records.findings import Finding
from ..records.job import MetricsMessage, RankPosition, RankStatus, RankSummary, Waits
from ..runtime import clock
from ..runtime.flag import Flag
from ..runtime.guard import Guard, Part
from .collective_timer import CollectiveTimer
from .epoch_exchange import TIMEOUT_S, EpochMetricsExchange
from .follower import Follower
from .job import Job
from .leader import Leader
from .locator import Locator
from .messages import Outbox
from .single_process import Combined, LocalRank, SingleProcess
from .store_client import StoreClient
from .summary import summarize

_CHECK_EVERY_S = 0.1
_RECENT_S = 15.0


def join(
    find_job: Callable[[], Job | None], fail_on: tuple[str, ...], metric_set: str, guard: Guard
) -> SingleProcess:
    """Returns the job of a fit that is about to begin, given the monitor's options."""
    job = guard.run(Part.RANK_EXCHANGE, find_job)
    return JobRank(job, fail_on, metric_set, guard) if job else SingleProcess()


class _Sighting(NamedTuple):
    """Where this rank was at its latest stall, or at its latest answer to a roll call."""

    number: int = 0  # of that stall or roll call
    where: RankPosition | None = None
    at: float = 0

    @property
    def recent(self) -> RankPosition | None:
        return self.where if clock.now() - self.at < _RECENT_S else None


class JobRank(SingleProcess):
    """A process that is one rank of a job. If the exchange fails, it goes on as if it were alone.

    A thread of its own answers roll calls and, on the leader, logs other ranks' news, also while
    the training thread is stuck. What both threads change goes with `LocalRank.lock`.
    """

    is_distributed = True

    def __init__(self, job: Job, fail_on: tuple[str, ...], metric_set: str, guard: Guard) -> None:
        self._job = job
        self._own_fail_on = fail_on
        self._logs_metrics = metric_set != "none"
        self._guard = guard
        self._client = StoreClient(job, lambda error: guard.fail(Part.RANK_EXCHANGE, error))
        self._exchange = EpochMetricsExchange(self._client, job.world_size, metric_set == "all")
        self._follower = Follower(self._client)
        self._outbox = Outbox()
        self._own: list[Finding] = []
        self._leader_has_reported = False
        # These two exist from `start` on. The leader is in use only while this rank leads.
        self._leader: Leader | None = None
        self._collectives: CollectiveTimer | None = None
        self._stall = _Sighting()  # published by the watcher's thread
        self._answer = _Sighting()  # published by ours
        self._stop = Flag()
        self._thread = threading.Thread(target=self._run, name="utilcallbacks-job", daemon=True)

    @override
    def identify(self, start: Start) -> Start:
        client = self._client
        self._guard.run(Part.RANK_EXCHANGE, client.start)
        try:
            client.wait(lambda: client.job_id or self._has_failed, TIMEOUT_S)
        except BaseException:  # an interrupt, and there is no fit yet that could be ended
            client.stop()
            raise
        return replace(
            start,
            job=client.job_id or start.run_id,
            rank=self._job.rank,
            world_size=self._job.world_size,
            host=platform.node() or None,
        )

    @override
    def start(self, local: LocalRank, locator: Locator, timer: PhaseTimer) -> None:
        self._local = local
        self._locator = locator
        self._collectives = collectives = CollectiveTimer(timer, self._guard)
        self._locate = partial(locator.locate, collectives)
        self._leader = Leader(self._client, local.run, self._guard.run)
        local.set_quiet(not self._client.leads)
        collectives.attempt(self._job.watch, collectives)
        self._guard.run(Part.RANK_EXCHANGE, self._post)
        self._guard.run(Part.RANK_EXCHANGE, self._thread.start)

    @override
    def step_begin(self, traced: bool) -> None:
        if self._collectives:
            self._collectives.step_begin(traced)

    @override
    def step_end(self) -> None:
        if self._collectives:
            self._collectives.step_end()

    @override
    def warm_up_ended(self) -> None:
        if self._collectives:
            self._collectives.warm_up_ended()

    @override
    def take_waits(self) -> Waits | None:
        return self._collectives.take() if self._collectives else None

    @override
    def findings_to_log(self, own: list[Finding], now: bool) -> list[Finding]:
        if not self._leader:
            return own
        found = self._guard.run(Part.RANK_EXCHANGE, self._findings_to_log, own, now)
        return own if found is None else found

    @override
    def final_findings(
        self, own: Callable[[], list[Finding]], reported: list[Finding]
    ) -> list[Finding]:
        if self._leading or not self._leader:
            return reported
        if self._leader_has_reported:
            return []
        return self._follower.findings_to_log(own(), alone=True)

    @override
    def other_ranks(self) -> Sequence[RankSummary]:
        return leader.other_ranks() if (leader := self._leading) else ()

    @override
    def stalled(self, stall: Stall) -> None:
        if self._leader:
            self._guard.run(Part.RANK_EXCHANGE, self._post_stall)

    @override
    def epoch(self, metrics: Metrics) -> Combined:
        return self._guard.run(Part.RANK_EXCHANGE, self._epoch, metrics) or super().epoch(metrics)

    @override
    def interim(self, metrics: Metrics, log: Callable[[Combined], None]) -> None:
        self._guard.run(Part.RANK_EXCHANGE, self._interim, metrics, log)
        if self._has_failed:
            super().interim(metrics, log)

    @override
    def failing(self, own: list[Finding]) -> list[Finding]:
        """All ranks raise after the same step, so that none is left behind in a collective."""
        if not self._leader or self._has_failed:
            return own
        leader = self._leading
        steps = self._locator.steps_done
        if leader and own and not leader.orders.failing and steps:
            self._guard.run(Part.RANK_EXCHANGE, leader.order_stop, own, steps)
        orders = leader.orders if leader else self._client.orders
        if orders and orders.failing:
            return list(orders.failing) if steps >= orders.stop_at else []
        return [] if leader else own

    @override
    def gather(self) -> None:
        self._stop_watching(timeout_s=2 * TIMEOUT_S)
        if self._leader:
            self._guard.run(Part.RANK_EXCHANGE, self._gather)

    @override
    def close(self, own: list[Finding]) -> list[Finding]:
        if leader := self._leading:
            leader.close(own)
        self._client.stop()
        return own or list(self._client.orders.failing if self._client.orders else ())

    @override
    def stop(self) -> None:
        self._stop_watching(timeout_s=0)
        self._client.stop()

    @property
    def _has_failed(self) -> bool:
        return Part.RANK_EXCHANGE in self._guard.off

    @property
    def _leading(self) -> Leader | None:
        return self._leader if self._client.leads else None

    def _stop_watching(self, timeout_s: float) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(timeout_s)
        self._guard.always(Part.CLEAN_UP, self._job.close)
        if self._collectives:
            self._collectives.close()

    def _post(self, metrics: MetricsMessage | None = None, urgent: bool = False) -> None:
        """Sends this rank's summary. The leader does too, for a rank that may have to take over."""
        with self._local.lock:
            summary = summarize(self._local.run, self._own)
            notes = replace(summary.notes, fail_on=self._own_fail_on)
            stall = self._stall
            answer = self._answer
            status = RankStatus(
                standing=summary.standing,
                stalls=stall.number,
                stalled=stall.recent,
                call=answer.number,
                now=answer.recent,
            )
            messages = self._outbox.post(notes, status, metrics, urgent)
            self._client.send(messages, last=summary.standing.outcome is not None)

    def _post_afresh(self) -> None:
        with self._local.lock:
            self._own = self._local.own_findings()
            self._post(urgent=True)

    def _post_stall(self) -> None:
        self._stall = _Sighting(self._stall.number + 1, self._locate(), clock.now())
        self._post(urgent=True)

    def _findings_to_log(self, own: list[Finding], now: bool) -> list[Finding]:
        self._own = own
        if self._local.run.end is None:
            self._post()
        leader = self._leading
        self._local.set_quiet(leader is None)
        if leader is None:
            return self._follower.findings_to_log(own, self._follower.is_alone)
        others = leader.other_ranks()
        self.fail_on = frozenset(code for rank in others for code in rank.notes.fail_on)
        return leader.findings_to_log(own, now)

    def _epoch(self, metrics: Metrics) -> Combined:
        self._log_held_interim(overdue=True)
        own = self._exchange.next_epoch(metrics)
        self._post(own)
        if not self._leading:
            self._follower.find_leader()
        if self._leading:
            return self._exchange.lead(own)
        if self._logs_metrics and self._local.run.framework.has_loggers:
            return self._exchange.follow(own)
        return Combined(recorded=metrics, logged={})  # a loop's `log` is called by the leader

    def _interim(self, metrics: Metrics, log: Callable[[Combined], None]) -> None:
        with self._local.lock:
            self._log_held_interim(overdue=True)
            own = self._exchange.next_interim(metrics)
            self._post(own)
            if self._leading:
                self._exchange.hold_interim(own, log)

    def _log_held_interim(self, overdue: bool = False) -> None:
        with self._local.lock:
            self._exchange.log_held_interim(overdue)

    def _gather(self) -> None:
        end = self._local.run.end
        failed = end is None or end.outcome != "finished"
        self._post_afresh()
        if not self._leading:
            self._follower.find_leader()
        if leader := self._leading:
            self._log_held_interim(overdue=True)
            leader.gather(self._exchange.gave_up_on, failed)
            self._local.run_rules()
        else:
            self._leader_has_reported = self._follower.await_close(may_fail=not failed)

    def _run(self) -> None:
        seen: object = None  # what the rules last went by
        while not self._stop.wait(_CHECK_EVERY_S) and not self._has_failed:
            if leader := self._leading:
                seen = self._guard.run(Part.RANK_EXCHANGE, self._check_as_leader, leader, seen)
            else:
                seen = self._guard.run(Part.RANK_EXCHANGE, self._check_as_follower, seen)

    def _check_as_follower(self, was_alone: object) -> bool:
        """Answers a roll call, and logs its own findings once nobody else will."""
        if (call := self._client.call) != self._answer.number:
            self._answer = _Sighting(call, self._locate(), clock.now())
            self._post_afresh()
        stall = self._stall
        self._follower.check(self._locator.steps_done > 0, stall.at if stall.recent else None)
        alone = self._follower.is_alone
        if alone and not was_alone:
            self._local.run_rules()
        return alone

    def _check_as_leader(self, leader: Leader, seen_peers: object) -> object:
        """Looks into stalls, and logs the other ranks' news. Returns the peers that it went by."""
        stall = self._stall
        if hang := leader.find_hang(stall.number, stall.recent, self._locate):
            self._local.record(hang)
        peers = self._client.peers
        has_news = peers is not seen_peers or leader.holds_findings
        if hang or (self._local.has_first_line and has_news):
            self._local.run_rules()
            leader.acknowledge_ends(peers)
            seen_peers = peers
        self._log_held_interim()
        return seen_peers
