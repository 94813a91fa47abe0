"""The work of the rank that logs for the job: rank 0, or one that has taken over from it."""

from collections.abc import Callable

from ..analysis.run import Run
from ..records.findings import Finding
from ..records.job import Hang, LeaderMessage, RankPosition, RankSummary
from ..records.thresholds import LIMITS
from ..rules.core.parts import Attempt, directly
from ..rules.core.policy import subject
from ..rules.core.registry import rule_for
from ..rules.diagnose.job import job_findings
from ..runtime import clock
from .epoch_exchange import TIMEOUT_S
from .hang import blame
from .store_client import StoreClient
from .store_keys import Peer
from .summary import summarize

_MAX_FAILING = 3


class Leader:
    """Merges the ranks' findings, finds the rank that hangs, and has all ranks stop together.

    It knows the other ranks through `client.peers` alone. `findings_to_log` runs under the run's
    lock, `find_hang` and `acknowledge_ends` on the job's thread, and the rest on the training one.
    """

    def __init__(self, client: StoreClient, run: Run, attempt: Attempt = directly) -> None:
        self.holds_findings = False  # a finding waits to see whether other ranks have it too
        self.orders = LeaderMessage(client.rank)
        self._client = client
        self._run = run
        self._attempt = attempt
        self._first_seen: dict[object, float] = {}
        self._stalls = 0
        self._acknowledged: set[int] = set()

    def other_ranks(self) -> list[RankSummary]:
        return [peer.summary for peer in self._client.peers.values()]

    def findings_to_log(self, own: list[Finding], now: bool) -> list[Finding]:
        """Returns the job's findings that are ready to be logged.

        A finding is logged once, so it waits a moment for the other ranks that may have it too.
        """
        at = clock.now()
        running = self._running()
        summaries = [summarize(self._run, own), *self.other_ranks()]
        found = job_findings(self._run, summaries, self._attempt)
        early = any(p.status.standing.steady_s < LIMITS.certain_after_s for p in running)
        grace_s = 4 * self._client.poll_s
        ready = []
        ended = len(running) < len(self._client.peers)
        self.holds_findings = False
        for finding in found:
            rule = rule_for(finding.code)
            if rule.needs_roll_call and not self._run.hangs:
                continue  # `find_hang` will say whose it is
            if rule.only_for_cost and early:
                continue
            waited = at - self._first_seen.setdefault(subject(finding), at) >= grace_s
            everyone = len(finding.ranks or ()) == self._run.start.world_size
            if now or ended or waited or everyone or rule.needs_roll_call:
                ready.append(finding)
            else:
                self.holds_findings = True
        return ready

    def acknowledge_ends(self, peers: dict[int, Peer]) -> None:
        """Tells each rank that has ended early that its findings have been logged."""
        for rank, peer in peers.items():
            if peer.status.standing.outcome and rank not in self._acknowledged:
                self._acknowledged.add(rank)
                self._client.publish(f"{rank}/heard", True)

    def find_hang(
        self, stalls: int, stalled: RankPosition | None, locate: Callable[[], RankPosition]
    ) -> Hang | None:
        """After a new stall on any rank, finds which ranks the job waits for.

        The arguments are this rank's: its count of stalls, its latest, and where it is now.
        """
        client = self._client
        count = stalls + sum(peer.status.stalls for peer in client.peers.values())
        if count == self._stalls:
            return None
        self._stalls = count
        answers = self.roll_call() | {client.rank: locate()}
        peers = client.peers
        known = {rank: peer.status.stalled for rank, peer in peers.items()} | {client.rank: stalled}
        reported = {rank: at for rank, at in known.items() if at}
        if not any(r in answers and _is_same_stall(answers[r], at) for r, at in reported.items()):
            return blame(reported, (), (), ())  # it is over, so only what was seen then tells
        ended = [rank for rank, peer in peers.items() if peer.status.standing.outcome]
        silent = sorted(peers.keys() - answers.keys() - set(ended))
        everyone = range(self._run.start.world_size)
        unwatched = [rank for rank in everyone if rank not in peers and rank != client.rank]
        return blame(answers, sorted(ended), silent, unwatched)

    def roll_call(self, timeout_s: float = TIMEOUT_S) -> dict[int, RankPosition]:
        """Returns where the ranks that answer are. Each also brings its summary up to date."""
        client = self._client
        call = client.start_roll_call()
        client.wait(
            lambda: all(peer.status.call >= call for peer in self._running()),
            timeout_s + 2 * client.poll_s,
        )
        statuses = {peer.summary.rank: peer.status for peer in self._running()}
        return {rank: s.now for rank, s in statuses.items() if s.call >= call and s.now}

    def order_stop(self, failing: list[Finding], steps: int) -> None:
        """Names a step that no rank has begun, and sees that all know to stop after it.

        While this rank stands still, the others get no further than their next collective.
        """
        furthest = max([steps, *(at.stall.step for at in self.roll_call().values())])
        self.orders = LeaderMessage(self._client.rank, tuple(failing[:_MAX_FAILING]), furthest + 2)
        self._client.publish("orders", self.orders)
        self.roll_call()

    def gather(self, gave_up_on: Callable[[int], bool], failed: bool) -> None:
        """Waits for the others' last summaries. After an error here, they are in a collective."""
        client = self._client
        everyone = range(self._run.start.world_size)
        if not failed:
            awaited = {rank for rank in everyone if rank != client.rank and not gave_up_on(rank)}
            client.wait(lambda: awaited <= client.peers.keys() and not self._running(), TIMEOUT_S)
        if self._running():
            self.roll_call(TIMEOUT_S / 4)

    def close(self, failing: list[Finding]) -> None:
        """Tells the others that the verdict is logged, and which findings fail the job."""
        orders = LeaderMessage(
            leader=self._client.rank,
            failing=tuple(failing[:_MAX_FAILING]),
            stop_at=self.orders.stop_at,
            closed=True,
        )
        self._client.publish("orders", orders)
        self._client.linger()

    def _running(self) -> list[Peer]:
        return [peer for peer in self._client.peers.values() if not peer.status.standing.outcome]


def _is_same_stall(now: RankPosition, then: RankPosition) -> bool:
    return now.stall.step == then.stall.step and now.stall.seconds >= then.stall.seconds
