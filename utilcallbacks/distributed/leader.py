"""What the rank that speaks for the job does: rank 0, or a stand-in for it."""

from collections.abc import Callable

from ..analysis.run import Run
from ..records.findings import Finding, subject
from ..records.job import Hang, Orders, Summary, Whereabouts
from ..records.thresholds import LIMITS
from ..rules.attempt import Attempt, directly
from ..rules.job.waiting import BY_COST
from ..runtime import clock
from .epoch_exchange import PATIENCE_S
from .hang import blame
from .merge import job_findings
from .store_client import StoreClient
from .store_keys import Peer
from .summary import summarize

_COMPARED = (*BY_COST, "straggler", "communication-bound")
_MAX_FAILING = 3


class Leader:
    """It knows the other ranks through `wire.peers` alone."""

    def __init__(self, wire: StoreClient, run: Run, attempt: Attempt = directly) -> None:
        self.holds = False  # a finding waits to see whether other ranks have it too
        self.orders = Orders(wire.rank)
        self._wire = wire
        self._run = run
        self._attempt = attempt
        self._first_seen: dict[object, float] = {}
        self._called = self._stalls = 0
        self._acknowledged: set[int] = set()

    def others(self) -> list[Summary]:
        return [peer.summary for peer in self._wire.peers.values()]

    def to_tell(self, own: list[Finding], now: bool) -> list[Finding]:
        """A finding is said once, so it waits a moment for the other ranks that may have it."""
        at = clock.now()
        running = self._running()
        summaries = [summarize(self._run, own), *self.others()]
        found = job_findings(self._run, summaries, self._attempt)
        early = any(p.status.standing.steady_s < LIMITS.certain_after_s for p in running)
        grace_s = 4 * self._wire.poll_s
        ripe = []
        ended = len(running) < len(self._wire.peers)
        self.holds = False
        for finding in found:
            if finding.code == "stalled" and not self._run.hangs:
                continue  # an enquiry will say whose it is
            if finding.code in _COMPARED and early:
                continue
            waited = at - self._first_seen.setdefault(subject(finding), at) >= grace_s
            everyone = len(finding.ranks or ()) == self._run.start.world_size
            if now or ended or waited or everyone or finding.code == "stalled":
                ripe.append(finding)
            else:
                self.holds = True
        return ripe

    def acknowledge_ends(self, peers: dict[int, Peer]) -> None:
        """Call after a review of `peers`. A rank that has failed waits to be spoken for."""
        for rank, peer in peers.items():
            if peer.status.standing.outcome and rank not in self._acknowledged:
                self._acknowledged.add(rank)
                self._wire.publish(f"{rank}/heard", True)

    def enquire(
        self, stalls: int, stalled: Whereabouts | None, locate: Callable[[], Whereabouts]
    ) -> Hang | None:
        """After a new stall on any rank, find whom the job waits for. The arguments are ours."""
        wire = self._wire
        count = stalls + sum(peer.status.stalls for peer in wire.peers.values())
        if count == self._stalls:
            return None
        self._stalls = count
        answers = self.roll_call() | {wire.rank: locate()}
        peers = wire.peers
        known = {rank: peer.status.stalled for rank, peer in peers.items()} | {wire.rank: stalled}
        reported = {rank: at for rank, at in known.items() if at}
        if not any(r in answers and _is_still(answers[r], at) for r, at in reported.items()):
            return blame(reported, (), (), ())  # it is over, so only what was seen then tells
        ended = [rank for rank, peer in peers.items() if peer.status.standing.outcome]
        silent = sorted(peers.keys() - answers.keys() - set(ended))
        everyone = range(self._run.start.world_size)
        unwatched = [rank for rank in everyone if rank not in peers and rank != wire.rank]
        return blame(answers, sorted(ended), silent, unwatched)

    def roll_call(self, patience_s: float = PATIENCE_S) -> dict[int, Whereabouts]:
        """Where the ranks that answer are. Each also brings its summary up to date."""
        wire = self._wire
        call = self._called = max(self._called, wire.call) + 1
        wire.ring()
        wire.wait(
            lambda: all(peer.status.call >= call for peer in self._running()),
            patience_s + 2 * wire.poll_s,
        )
        statuses = {peer.summary.rank: peer.status for peer in self._running()}
        return {rank: s.now for rank, s in statuses.items() if s.call >= call and s.now}

    def order_stop(self, failing: list[Finding], steps: int) -> None:
        """Name a step that no rank has begun, and see that all know of it before going on.

        While this rank stands still, the others get no further than their next collective.
        """
        furthest = max([steps, *(at.stall.step for at in self.roll_call().values())])
        self.orders = Orders(self._wire.rank, tuple(failing[:_MAX_FAILING]), furthest + 2)
        self._wire.publish("orders", self.orders)
        self.roll_call()

    def gather(self, gave_up_on: Callable[[int], bool], failed: bool) -> None:
        """Wait for the others' last summaries. After an error here, they are in a collective."""
        wire = self._wire
        everyone = range(self._run.start.world_size)
        if not failed:
            awaited = {rank for rank in everyone if rank != wire.rank and not gave_up_on(rank)}
            wire.wait(lambda: awaited <= wire.peers.keys() and not self._running(), PATIENCE_S)
        if self._running():
            self.roll_call(PATIENCE_S / 4)

    def close(self, failing: list[Finding]) -> None:
        orders = Orders(self._wire.rank, tuple(failing[:_MAX_FAILING]), self.orders.stop_at, True)
        self._wire.publish("orders", orders)

    def _running(self) -> list[Peer]:
        return [peer for peer in self._wire.peers.values() if not peer.status.standing.outcome]


def _is_still(now: Whereabouts, then: Whereabouts) -> bool:
    return now.stall.step == then.stall.step and now.stall.seconds >= then.stall.seconds
