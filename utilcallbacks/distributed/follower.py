"""What the other ranks do: leave the talking to the leader, for as long as there is one."""

import math

from msgspec.structs import replace

from ..records.findings import Finding, subject
from ..runtime import clock
from .epoch_exchange import PATIENCE_S
from .store_client import StoreClient

# A leader that knows of a stall starts a roll call within this time, even after another one.
_CALLED_WITHIN_S = 2 * PATIENCE_S + 1


class Follower:
    """Its findings count as said once the leader has had the time to read them."""

    def __init__(self, wire: StoreClient) -> None:
        self._wire = wire
        self._sent_at: dict[object, float] = {}
        self._led_at = self._called_at = -math.inf
        self._unled_since: float | None = None
        self._call = 0
        self._leader = 0
        self._leader_since = clock.now()

    @property
    def is_alone(self) -> bool:
        """The store is gone or stuck, or the leader has left."""
        return self._wire.out_of_touch

    def to_tell(self, own: list[Finding], alone: bool) -> list[Finding]:
        """On its own, it gives the warnings that nobody has given for it."""
        now = clock.now()
        wire = self._wire
        if not alone:
            for finding in own:
                self._sent_at.setdefault(_key(finding), now)
            return []
        spoken_for = wire.heard or bool(wire.orders and wire.orders.closed)
        until = now if spoken_for else self._led_at - PATIENCE_S
        return [
            replace(finding, ranks=[wire.rank])
            for finding in own
            if self._sent_at.get(_key(finding), math.inf) > until
        ]

    def check(self, has_stepped: bool, stalled_at: float | None) -> None:
        """Take the lead if rank 0 has no monitor, or if the leader does not notice a stall."""
        now = clock.now()
        wire = self._wire
        if wire.orders is None:
            # A finished step shows that rank 0 has started to train, too.
            self._unled_since = self._unled_since or (now if has_stepped else None)
            if self._unled_since and now - self._unled_since > PATIENCE_S:
                wire.claim()
            return
        self._led_at = wire.touched_at
        if wire.call != self._call:
            self._call = wire.call
            self._called_at = now
        if wire.orders.leader != self._leader:
            self._leader = wire.orders.leader
            self._leader_since = now
        unnoticed = stalled_at is not None and self._called_at < stalled_at - PATIENCE_S - 1
        if unnoticed and now - max(stalled_at or 0, self._leader_since) > _CALLED_WITHIN_S:
            wire.claim()

    def find_leader(self) -> None:
        """Before the first thing that a leader has to say."""
        wire = self._wire
        if wire.orders is None and not wire.wait(lambda: wire.orders, PATIENCE_S):
            wire.claim()
            wire.wait(lambda: wire.orders, PATIENCE_S / 2)

    def await_close(self, may_fail: bool) -> bool:
        """Whether the leader has spoken for this rank. With `may_fail`, its verdict is needed."""
        wire = self._wire

        def closed() -> bool:
            return bool(wire.orders and wire.orders.closed)

        wire.wait(lambda: closed() or (wire.heard and not may_fail), 2 * PATIENCE_S)
        return closed() or wire.heard


def _key(finding: Finding) -> object:
    return subject(finding), finding.severity
