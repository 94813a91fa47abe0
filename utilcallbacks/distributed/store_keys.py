"""A fit's keys in the job's store. There is a fixed set, which the last rank to leave deletes:

    <rank>/status, notes, figures   a rank's latest messages; the status tells if the rest changed
    <rank>/heard                    the leader has logged this rank's early end
    roll, news, left                the ranks that have a monitor; counts of messages and of leavers
    id, orders, answer, call        the job's name; the leader's orders, its metrics, its roll calls

Outside any fit, `fits/<rank>` and `ended` count the fits.
"""

from dataclasses import dataclass

from ..records.job import MetricsMessage, RankInfo, RankStatus, RankSummary
from .job import Store
from .messages import unpack

_SLOTS = ("notes", "figures")
_SHARED_KEYS = ("id", "roll", "news", "orders", "answer", "call", "left")


@dataclass(frozen=True)
class Peer:
    """The latest that a rank has sent."""

    summary: RankSummary
    status: RankStatus
    figures: MetricsMessage | None
    head: bytes  # the status as it came, behind a count for each of the other slots


class StoreKeys:
    """One rank's view of its next fit. Making one, like every method, calls the store."""

    def __init__(self, fits: Store, rank: int) -> None:
        # Each rank's nth fit is the same fit, if those that it had no monitor for are counted too.
        number = fits.add(f"fits/{rank}", 1)
        ended = int(fits.peek("ended") or 0)
        self._number = number if number > ended else fits.add(f"fits/{rank}", ended + 1 - number)
        self.store = fits.under(str(self._number))
        self._fits = fits
        self._rank = rank
        self._counts = dict.fromkeys(_SLOTS, 0)
        self._news: bytes | None = None
        self._enrolled = False

    def send(self, messages: dict[str, bytes]) -> None:
        """Stores this rank's messages, by slot. The first have to include the notes."""
        store = self.store
        rank = self._rank
        for slot in _SLOTS:
            if slot in messages:
                store.put(f"{rank}/{slot}", messages[slot])
                self._counts[slot] = self._counts[slot] % 255 + 1
        store.put(f"{rank}/status", bytes(self._counts.values()) + messages["status"])
        if not self._enrolled:
            store.append("roll", b"%d " % rank)
            self._enrolled = True
        store.add("news", 1)

    def read(self, known: dict[int, Peer]) -> dict[int, Peer]:
        """Returns the other ranks, in four calls however many they are; with no news, `known`."""
        store = self.store
        if (news := store.peek("news")) == self._news:
            return known
        self._news = news
        ranks = [rank for rank in self._roll() if rank != self._rank]
        heads = zip(ranks, store.peek_all([f"{rank}/status" for rank in ranks]), strict=True)
        old_heads = {
            rank: known[rank].head if rank in known else bytes(len(_SLOTS)) for rank in ranks
        }
        changed = {rank: head for rank, head in heads if head != old_heads[rank]}
        keys = [
            f"{rank}/{slot}"
            for rank, head in changed.items()
            for place, slot in enumerate(_SLOTS)
            if head[place] != old_heads[rank][place]
        ]
        sent = dict(zip(keys, store.peek_all(keys), strict=True))
        peers = {}
        for rank, head in changed.items():
            sent_notes, sent_figures = (sent.get(f"{rank}/{slot}") for slot in _SLOTS)
            status = unpack(head[len(_SLOTS) :], RankStatus)
            earlier = known.get(rank)
            notes = unpack(sent_notes, RankInfo) if sent_notes else known[rank].summary.notes
            figures = earlier.figures if earlier else None
            figures = unpack(sent_figures, MetricsMessage) if sent_figures else figures
            peers[rank] = Peer(RankSummary(rank, notes, status.standing), status, figures, head)
        return known | peers if peers else known

    def others_have_left(self) -> bool:
        return int(self.store.peek("left") or 0) >= len(self._roll()) - 1

    def leave(self, leads: bool) -> None:
        """Ends this rank's part in the fit. The last to leave deletes the keys."""
        if leads:
            self._fits.put("ended", b"%d" % self._number)
        ranks = self._roll()
        if self._enrolled and self.store.add("left", 1) >= len(ranks):
            own = (f"{rank}/{slot}" for rank in ranks for slot in ("status", "heard", *_SLOTS))
            for key in (*_SHARED_KEYS, *own):
                self.store.delete(key)

    def _roll(self) -> list[int]:
        return [int(rank) for rank in (self.store.peek("roll") or b"").split()]
