"""The thread that owns the job's store. Any call to that may block, so no other thread makes one.

A fit has a fixed set of keys, which the last rank to leave deletes:

    <rank>/status, notes, figures   a rank's latest messages; the status tells if the rest changed
    roll, news, left                the ranks that have a monitor; counts of messages and of leavers
    id, orders, answer, call        the job's name; the leader's orders, its figures, its roll calls
    <rank>/heard                    the leader has told of this rank's early end
"""

import secrets
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from ...probes.job import Job, Store
from ...records.job import Figures, Notes, Orders, Status, Summary
from .messages import pack, unpack

_SLOTS = ("notes", "figures")
_SHARED_KEYS = ("id", "roll", "news", "orders", "answer", "call", "left")
_OUT_OF_TOUCH_S = 5.0
_STOP_PATIENCE_S = 1.0


@dataclass(frozen=True)
class Peer:
    """The latest that a rank has sent."""

    summary: Summary
    status: Status
    figures: Figures | None
    head: bytes  # the status as it came, behind a count for each of the other slots


class Wire:
    """Other threads queue what they want sent, and read what has come, without ever blocking."""

    def __init__(self, job: Job, on_error: Callable[[Exception], None]) -> None:
        self.rank = job.rank
        # The store serves all ranks, so in a large job each asks less often.
        self.poll_s = 0.2 + job.world_size / 2000
        self.job_id: str | None = None
        self.orders: Orders | None = None
        self.answer: Figures | None = None
        self.call = 0
        self.heard = False
        self.peers: dict[int, Peer] = {}  # kept by the leader alone, and replaced as a whole
        self.stopped = False
        self._job, self._on_error = job, on_error
        self._first_gap_s = 0.001 + job.world_size / 50_000
        self._tasks: deque[Callable[[Store], object]] = deque()
        self._counts = dict.fromkeys(_SLOTS, 0)
        self._orders: bytes | None = None
        self._news: bytes | None = None
        self._enrolled = self._ended = self._stopping = False
        self._waiters, self._gap_s = 0, self.poll_s
        self.touched_at = perf_counter()
        self._wake, self._changed = threading.Event(), threading.Condition()
        self._thread = threading.Thread(target=self._run, name="utilcallbacks-store", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """What is queued is still sent, unless the store is stuck."""
        self._stopping = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(_STOP_PATIENCE_S)

    @property
    def leads(self) -> bool:
        return self.rank == 0 or (self.orders is not None and self.orders.leader == self.rank)

    @property
    def out_of_touch(self) -> bool:
        return self.stopped or perf_counter() - self.touched_at > _OUT_OF_TOUCH_S + self.poll_s

    def wait(self, done: Callable[[], object], seconds: float) -> bool:
        """Whether `done` came true in time. The store is asked more often meanwhile."""
        with self._changed:
            if not done() and not self.out_of_touch:
                self._waiters, self._gap_s = self._waiters + 1, self._first_gap_s
                self._wake.set()
                try:
                    self._changed.wait_for(lambda: done() or self.stopped, seconds)
                finally:
                    self._waiters -= 1
            return bool(done())

    def send(self, messages: dict[str, bytes], last: bool = False) -> None:
        """This rank's messages, by slot."""
        if messages:
            self._queue(lambda store: self._send(store, messages, last))

    def publish(self, key: str, message: object) -> None:
        """For the leader."""
        self._queue(lambda store: store.put(key, pack(message)))

    def ring(self) -> None:
        """Start a roll call, which every rank answers with where it is."""
        self._queue(lambda store: store.add("call", 1))

    def claim(self) -> None:
        """Take the lead, unless another rank has since the orders were last read."""
        seen = self._orders
        self._queue(lambda store: store.swap("orders", seen, pack(Orders(self.rank))))

    def _queue(self, task: Callable[[Store], object]) -> None:
        if not self.out_of_touch or len(self._tasks) < 64:
            self._tasks.append(task)
            self._wake.set()

    def _run(self) -> None:
        try:
            fits = self._job.connect()
            number = _fit_number(fits, self.rank)
            self._exchange(store := fits.under(str(number)))
            if self.leads:
                fits.put("ended", b"%d" % number)
            self._leave(store)
        except Exception as error:  # nothing above this thread could catch it
            # The store goes when rank 0 does, which is no failure of the monitor's.
            if self.job_id is None or not isinstance(error, RuntimeError | OSError):
                self._on_error(error)
        finally:
            with self._changed:
                self.stopped = True
                self._changed.notify_all()

    def _exchange(self, store: Store) -> None:
        self.job_id = store.swap("id", None, secrets.token_hex(4).encode()).decode()
        while True:
            self._wake.clear()
            stopping = self._stopping
            while self._tasks:
                self._tasks.popleft()(store)
            if stopping:
                break
            self._read(store)
            with self._changed:
                self.touched_at = perf_counter()
                self._changed.notify_all()
            if self.orders and self.orders.closed and not self.leads:
                break  # rank 0's process may end at any moment, and the store with it
            self._gap_s = min(self._gap_s * 1.3, self.poll_s / 4)
            self._wake.wait(self._gap_s if self._waiters else self.poll_s)

    def _send(self, store: Store, messages: dict[str, bytes], last: bool) -> None:
        for slot in _SLOTS:
            if slot in messages:
                store.put(f"{self.rank}/{slot}", messages[slot])
                self._counts[slot] = self._counts[slot] % 255 + 1
        store.put(f"{self.rank}/status", bytes(self._counts.values()) + messages["status"])
        if not self._enrolled:
            store.append("roll", b"%d " % self.rank)
        store.add("news", 1)
        self._enrolled, self._ended = True, last

    def _read(self, store: Store) -> None:
        """The call is read first, so that to answer one is to have the orders from before it."""
        call = int(store.peek("call") or 0)
        orders = store.peek("orders")
        if self.rank == 0 and (orders is None or unpack(orders, Orders).leader):
            store.put("orders", orders := pack(Orders(0)))
        if orders and orders != self._orders:
            self._orders, self.orders = orders, unpack(orders, Orders)
        self.call = call
        if self.leads:
            self._read_peers(store)
        elif self._ended:
            self.heard = store.peek(f"{self.rank}/heard") is not None
        elif self._waiters and (answer := store.peek("answer")):
            self.answer = unpack(answer, Figures)

    def _read_peers(self, store: Store) -> None:
        news = store.peek("news")
        if news == self._news:
            return
        self._news, peers = news, dict(self.peers)
        ranks = [rank for rank in _roll(store) if rank != self.rank]
        heads = dict(zip(ranks, store.peek_all([f"{r}/status" for r in ranks]), strict=True))
        was = {rank: peers[rank].head if rank in peers else b"\0\0" for rank in ranks}
        keys = [
            f"{rank}/{slot}"
            for rank, head in heads.items()
            for place, slot in enumerate(_SLOTS)
            if head[place] != was[rank][place]
        ]
        fresh = dict(zip(keys, store.peek_all(keys), strict=True))
        for rank, head in heads.items():
            if head != was[rank]:
                notes, figures = (fresh.get(f"{rank}/{slot}") for slot in _SLOTS)
                status = unpack(head[len(_SLOTS) :], Status)
                before = peers.get(rank)
                known = unpack(notes, Notes) if notes else peers[rank].summary.notes
                latest = unpack(figures, Figures) if figures else getattr(before, "figures", None)
                peers[rank] = Peer(Summary(rank, known, status.standing), status, latest, head)
        self.peers = peers

    def _leave(self, store: Store) -> None:
        ranks = _roll(store)
        if self._enrolled and store.add("left", 1) >= len(ranks):
            own = (f"{rank}/{slot}" for rank in ranks for slot in ("status", "heard", *_SLOTS))
            for key in (*_SHARED_KEYS, *own):
                store.delete(key)


def _fit_number(fits: Store, rank: int) -> int:
    """Each rank's nth fit is the same fit, if those that it had no monitor for are counted too."""
    number, ended = fits.add(f"fits/{rank}", 1), int(fits.peek("ended") or 0)
    return number if number > ended else fits.add(f"fits/{rank}", ended + 1 - number)


def _roll(store: Store) -> list[int]:
    return [int(rank) for rank in (store.peek("roll") or b"").split()]
