"""One rank's part in a job: it sends its summaries, and leads or follows."""

import platform
import threading
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ..collectors.phases import PhaseTimer
from ..engines.base import Engine
from ..monitor.options import Options
from ..monitor.recorder import Recorder
from ..outputs.metrics import Metrics
from ..records.events import Stall, Start
from ..records.findings import Finding
from ..records.job import Figures, Status, Summary, Whereabouts
from ..runtime import clock
from ..runtime.flag import Flag
from ..runtime.guard import Guard
from .collective_timer import CollectiveTimer
from .epoch_exchange import PATIENCE_S, EpochMetricsExchange
from .follower import Follower
from .job import Job
from .leader import Leader
from .locator import Locator
from .messages import Outbox
from .single_process import Combined, SingleProcess
from .store_client import StoreClient
from .summary import summarize

PART = "the exchange with the other ranks"
_CHECK_EVERY_S = 0.1
_RECENT_S = 15.0


def join(engine: Engine, options: Options, timer: PhaseTimer, guard: Guard) -> SingleProcess:
    """The team of a fit that is about to begin."""
    job = guard.run(PART, engine.job)
    return Member(job, options, CollectiveTimer(timer, guard), guard) if job else SingleProcess()


class Member(SingleProcess):
    """If its part fails, the process goes on as if it were alone."""

    stopwatch: CollectiveTimer

    def __init__(
        self, job: Job, options: Options, stopwatch: CollectiveTimer, guard: Guard
    ) -> None:
        self.stopwatch = stopwatch
        self._job = job
        self._options = options
        self._guard = guard
        self._wire = StoreClient(job, lambda error: guard.fail(PART, error))
        self._meeting = EpochMetricsExchange(self._wire, job.world_size, options.metrics == "all")
        self._follower = Follower(self._wire)
        self._outbox = Outbox()
        self._leader: Leader | None = None  # once started; in use only while this rank leads
        self._own: list[Finding] = []
        self._stalls = self._answered = 0
        self._stall: tuple[Whereabouts, float] | None = None
        self._answer: tuple[Whereabouts, float] | None = None
        self._spoken_for = False
        self._stop = Flag()
        self._thread = threading.Thread(target=self._run, name="utilcallbacks-job", daemon=True)

    def stamp(self, start: Start) -> Start:
        job = self._job
        wire = self._wire
        self._guard.run(PART, wire.start)
        try:
            wire.wait(lambda: wire.job_id or PART in self._guard.off, PATIENCE_S)
        except BaseException:  # an interrupt, and there is no fit yet that could be ended
            wire.stop()
            raise
        name = wire.job_id or start.run_id
        host = platform.node() or None
        return replace(start, job=name, rank=job.rank, world_size=job.world_size, host=host)

    def start(self, journal: Recorder, locator: Locator) -> None:
        self._journal = journal
        self._locator = locator
        self._leader = Leader(self._wire, journal.run, self._guard.run)
        journal.announcer.quiet = not self._wire.leads
        self.stopwatch.attempt(self._job.watch, self.stopwatch)
        self._guard.run(PART, self._post)
        self._guard.run(PART, self._thread.start)

    def to_tell(self, own: list[Finding], now: bool) -> list[Finding]:
        told = self._guard.run(PART, self._to_tell, own, now) if self._leader else None
        return own if told is None else told

    def last_words(
        self, own: Callable[[], list[Finding]], reported: list[Finding]
    ) -> list[Finding]:
        if self._leading or not self._leader:
            return reported
        return [] if self._spoken_for else self._follower.to_tell(own(), alone=True)

    def others(self) -> Sequence[Summary]:
        return leader.others() if (leader := self._leading) else ()

    def stalled(self, stall: Stall) -> None:
        if self._leader and (where := self._guard.run(PART, self._locate)):
            self._stall = (where, clock.now())
            self._stalls = self._stalls + 1
            self._guard.run(PART, self._post, None, True)

    def epoch(self, metrics: Metrics) -> Combined:
        return self._guard.run(PART, self._epoch, metrics) or super().epoch(metrics)

    def interim(self, metrics: Metrics, say: Callable[[Combined], None]) -> None:
        if not self._guard.run(PART, self._interim, metrics, say):
            super().interim(metrics, say)

    def must_stop(self) -> bool:
        orders = self._wire.orders
        return bool((orders and orders.failing) or (self._leader and self._leader.orders.failing))

    def failing(self, own: list[Finding]) -> list[Finding]:
        """Ranks that raise after the same step leave none behind in a collective."""
        if not self._leader or PART in self._guard.off:
            return own
        leader = self._leading
        steps = self._locator.steps.done["train"]
        if leader and own and not leader.orders.failing and steps:
            self._guard.run(PART, leader.order_stop, own, steps)
        orders = leader.orders if leader else self._wire.orders
        if orders and orders.failing:
            return list(orders.failing) if steps >= orders.stop_at else []
        return [] if leader else own

    def gather(self) -> None:
        self._stop_watching(patience_s=2 * PATIENCE_S)
        if self._leader:
            self._guard.run(PART, self._gather)

    def close(self, own: list[Finding]) -> list[Finding]:
        if leader := self._leading:
            leader.close(own)
        self._wire.stop()
        return own or list(self._wire.orders.failing if self._wire.orders else ())

    def stop(self) -> None:
        self._stop_watching(patience_s=0)
        self._wire.stop()

    def _stop_watching(self, patience_s: float) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(patience_s)
        self._guard.always("clean-up", self._job.close)
        self.stopwatch.close()

    @property
    def _leading(self) -> Leader | None:
        return self._leader if self._wire.leads else None

    def _locate(self) -> Whereabouts:
        return self._locator.now(self.stopwatch)

    def _post(self, figures: Figures | None = None, urgent: bool = False) -> None:
        """The leader sends its own too, for the rank that may have to stand in for it."""
        with self._journal.lock:
            summary = summarize(self._journal.run, self._own)
            notes = replace(summary.notes, fail_on=self._options.fail_on)
            stalled = _recent(self._stall)[0]
            now = _recent(self._answer)[0]
            status = Status(summary.standing, self._stalls, stalled, self._answered, now)
            messages = self._outbox.post(notes, status, figures, urgent)
            self._wire.send(messages, last=summary.standing.outcome is not None)

    def _post_afresh(self) -> None:
        with self._journal.lock:
            self._own = self._journal.own_findings()
            self._post(urgent=True)

    def _to_tell(self, own: list[Finding], now: bool) -> list[Finding]:
        self._own = own
        announcer = self._journal.announcer
        if self._journal.run.end is None:
            self._post()
        if not (leader := self._leading):
            announcer.quiet = True
            return self._follower.to_tell(own, self._follower.is_alone)
        if announcer.quiet:
            announcer.quiet = announcer.opened = False
        self.fail_on = frozenset(code for rank in leader.others() for code in rank.notes.fail_on)
        return leader.to_tell(own, now)

    def _epoch(self, metrics: Metrics) -> Combined:
        figures = self._meeting.next_epoch(metrics)
        self._post(figures)
        if not self._leading:
            self._follower.find_leader()
        if not self._leading:
            logs = self._options.metrics != "none" and self._journal.run.start.adapter != "loop"
            return self._meeting.follow(figures, needs_answer=logs)
        return self._meeting.lead(figures)

    def _interim(self, metrics: Metrics, say: Callable[[Combined], None]) -> bool:
        self._post(figures := self._meeting.next_interim(metrics))
        if self._leading:
            self._meeting.hold_interim(figures, say)
        return True

    def _gather(self) -> None:
        journal = self._journal
        end = self._journal.run.end
        failed = end is None or end.outcome != "finished"
        self._post_afresh()
        if not self._leading:
            self._follower.find_leader()
        if leader := self._leading:
            self._meeting.say_interim(overdue=True)
            leader.gather(self._meeting.gave_up_on, failed)
            journal.review()
        else:
            self._spoken_for = self._follower.await_close(may_fail=not failed)

    def _run(self) -> None:
        seen: object = None
        while not self._stop.wait(_CHECK_EVERY_S) and PART not in self._guard.off:
            seen = self._guard.run(PART, self._check, seen)

    def _check(self, seen: object) -> object:
        """`seen` is what the last check returned: what the last review went by."""
        wire = self._wire
        journal = self._journal
        leader = self._leading
        if not leader:
            if wire.call != self._answered:
                self._answered, self._answer = wire.call, (self._locate(), clock.now())
                self._post_afresh()
            self._follower.check(self._locator.steps.done["train"] > 0, _recent(self._stall)[1])
            if (alone := self._follower.is_alone) and not seen:
                journal.review()
            return alone
        if hang := leader.enquire(self._stalls, _recent(self._stall)[0], self._locate):
            journal.add(hang)
        peers = wire.peers
        if hang or (journal.announcer.opened and (peers is not seen or leader.holds)):
            journal.review()
            leader.acknowledge_ends(peers)
            seen = peers
        self._meeting.say_interim()
        return seen


def _recent(
    seen: tuple[Whereabouts, float] | None,
) -> tuple[Whereabouts, float] | tuple[None, None]:
    return seen if seen and clock.now() - seen[1] < _RECENT_S else (None, None)
