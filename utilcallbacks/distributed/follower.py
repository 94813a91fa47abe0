"""The work of the other ranks, which leave the log to the leader for as long as there is one."""

import math

from msgspec.structs import replace

from ..records.findings import Finding
from ..rules.core.policy import subject
from ..runtime import clock
from .epoch_exchange import TIMEOUT_S
from .store_client import StoreClient

# A leader that knows of a stall starts a roll call within this time, even after another one.
_CALLED_WITHIN_S = 2 * TIMEOUT_S + 1


class Follower:
    """Keeps quiet while there is a leader, and takes over when there is none.

    Its findings count as logged once the leader has had the time to read them. `check` runs on the
    job's thread, `findings_to_log` under the run's lock, and the rest on the training thread.
    """

    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._sent_at: dict[object, float] = {}
        self._led_at = -math.inf
        self._called_at = -math.inf
        self._unled_since: float | None = None
        self._call = 0
        self._leader = 0
        self._leader_since = clock.now()

    @property
    def is_alone(self) -> bool:
        """Whether the store is gone or stuck, or the leader has left."""
        return self._client.out_of_touch

    def findings_to_log(self, own: list[Finding], alone: bool) -> list[Finding]:
        """Returns nothing, unless it is `alone`: then the findings that nobody has logged."""
        now = clock.now()
        client = self._client
        if not alone:
            for finding in own:
                self._sent_at.setdefault(_key(finding), now)
            return []
        leader_has_reported = client.heard or bool(client.orders and client.orders.closed)
        until = now if leader_has_reported else self._led_at - TIMEOUT_S
        return [
            replace(finding, ranks=[client.rank])
            for finding in own
            if self._sent_at.get(_key(finding), math.inf) > until
        ]

    def check(self, has_stepped: bool, stalled_at: float | None) -> None:
        """Takes the lead if rank 0 has no monitor, or if the leader does not notice a stall."""
        now = clock.now()
        client = self._client
        if client.orders is None:
            # A finished step shows that rank 0 has started to train, too.
            self._unled_since = self._unled_since or (now if has_stepped else None)
            if self._unled_since and now - self._unled_since > TIMEOUT_S:
                client.claim()
            return
        self._led_at = client.touched_at
        if client.call != self._call:
            self._call = client.call
            self._called_at = now
        if client.orders.leader != self._leader:
            self._leader = client.orders.leader
            self._leader_since = now
        unnoticed = stalled_at is not None and self._called_at < stalled_at - TIMEOUT_S - 1
        if unnoticed and now - max(stalled_at or 0, self._leader_since) > _CALLED_WITHIN_S:
            client.claim()

    def find_leader(self) -> None:
        """Waits for a leader to show itself, and takes the lead if none does."""
        client = self._client
        if client.orders is None and not client.wait(lambda: client.orders, TIMEOUT_S):
            client.claim()
            client.wait(lambda: client.orders, TIMEOUT_S / 2)

    def await_close(self, may_fail: bool) -> bool:
        """Returns whether the leader has logged for this rank.

        With `may_fail` it waits for the leader's verdict too, which says whether to raise.
        """
        client = self._client

        def closed() -> bool:
            return bool(client.orders and client.orders.closed)

        client.wait(lambda: closed() or (client.heard and not may_fail), 2 * TIMEOUT_S)
        return closed() or client.heard


def _key(finding: Finding) -> object:
    return subject(finding), finding.severity
