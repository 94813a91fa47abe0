"""The thread that calls the job's store. Any such call may block, so no other thread makes one."""

import secrets
import threading
from collections import deque
from collections.abc import Callable

from ..records.job import Figures, Orders
from ..runtime import clock
from ..runtime.flag import Flag
from .job import Job
from .messages import pack, unpack
from .store_keys import Peer, StoreKeys

_OUT_OF_TOUCH_S = 5.0
_STOP_PATIENCE_S = 1.0


class StoreClient:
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
        self._job = job
        self._on_error = on_error
        self._first_gap_s = 0.001 + job.world_size / 50_000
        self._tasks: deque[Callable[[StoreKeys], object]] = deque()
        self._orders: bytes | None = None
        self._ended = self._stopping = False
        self._waiters = 0
        self._gap_s = self.poll_s
        self.touched_at = clock.now()
        self._wake = Flag()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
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
        return self.stopped or clock.now() - self.touched_at > _OUT_OF_TOUCH_S + self.poll_s

    def wait(self, done: Callable[[], object], seconds: float) -> bool:
        """Whether `done` came true in time. The store is asked more often meanwhile."""
        with self._lock:  # an interrupt could leave the condition's own `with` holding it
            if not done() and not self.out_of_touch:
                self._waiters = self._waiters + 1
                self._gap_s = self._first_gap_s
                self._wake.set()
                try:
                    self._changed.wait_for(lambda: done() or self.stopped, seconds)
                finally:
                    self._waiters -= 1
            return bool(done())

    def send(self, messages: dict[str, bytes], last: bool = False) -> None:
        """This rank's messages, by slot."""
        if messages:
            self._ended = last
            self._queue(lambda board: board.send(messages))

    def publish(self, key: str, message: object) -> None:
        """For the leader."""
        self._queue(lambda board: board.store.put(key, pack(message)))

    def ring(self) -> None:
        """Start a roll call, which every rank answers with where it is."""
        self._queue(lambda board: board.store.add("call", 1))

    def claim(self) -> None:
        """Take the lead, unless another rank has since the orders were last read."""
        seen = self._orders
        self._queue(lambda board: board.store.swap("orders", seen, pack(Orders(self.rank))))

    def _queue(self, task: Callable[[StoreKeys], object]) -> None:
        if not self.out_of_touch or len(self._tasks) < 64:
            self._tasks.append(task)
            self._wake.set()

    def _run(self) -> None:
        try:
            self._exchange(StoreKeys(self._job.connect(), self.rank))
        except Exception as error:  # nothing above this thread could catch it
            # The store goes when rank 0 does, which is no failure of the monitor's.
            if self.job_id is None or not isinstance(error, RuntimeError | OSError):
                self._on_error(error)
        finally:
            with self._changed:
                self.stopped = True
                self._changed.notify_all()

    def _exchange(self, board: StoreKeys) -> None:
        self.job_id = board.store.swap("id", None, secrets.token_hex(4).encode()).decode()
        while True:
            self._wake.clear()
            stopping = self._stopping
            while self._tasks:
                self._tasks.popleft()(board)
            if stopping:
                break
            self._read(board)
            with self._changed:
                self.touched_at = clock.now()
                self._changed.notify_all()
            if self.orders and self.orders.closed and not self.leads:
                break  # rank 0's process may end at any moment, and the store with it
            self._gap_s = min(self._gap_s * 1.3, self.poll_s / 4)
            self._wake.wait(self._gap_s if self._waiters else self.poll_s)
        board.leave(self.leads)

    def _read(self, board: StoreKeys) -> None:
        """The call is read first, so that to answer one is to have the orders from before it."""
        store = board.store
        call = int(store.peek("call") or 0)
        orders = store.peek("orders")
        if self.rank == 0 and (orders is None or unpack(orders, Orders).leader):
            store.put("orders", orders := pack(Orders(0)))
        if orders and orders != self._orders:
            self._orders = orders
            self.orders = unpack(orders, Orders)
        self.call = call
        if self.leads:
            self.peers = board.read(self.peers)
        elif self._ended:
            self.heard = store.peek(f"{self.rank}/heard") is not None
        elif self._waiters and (answer := store.peek("answer")):
            self.answer = unpack(answer, Figures)
