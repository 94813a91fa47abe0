"""The thread that calls the job's store. Any such call may block, so no other thread makes one."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable

from ..records.job import LeaderMessage, MetricsMessage
from ..runtime import clock
from ..runtime.backoff import Backoff
from ..runtime.flag import Flag
from .job import Job
from .messages import pack, unpack
from .store_keys import Peer, StoreKeys

_OUT_OF_TOUCH_S = 5.0
_MAX_UNSENT = 64  # while out of touch
_STOP_TIMEOUT_S = 1.0
_LINGER_S = 0.8  # within the time that `stop` gives the thread
_LINGER_POLL_S = 0.01


class StoreClient:
    """Sends what other threads have queued, and publishes what the store holds.

    Its thread alone writes the public attributes, each as an immutable value. Only `wait` blocks.

    Attributes:
        job_id: the job's name, the same on every rank.
        orders: the leader's latest.
        answer: the job's metrics, as the leader sent them back.
        call: the number of the latest roll call.
        heard: whether the leader has logged this rank's early end.
        peers: the other ranks. Only the leader reads them.
        touched_at: when the store last answered.
    """

    def __init__(self, job: Job, on_error: Callable[[Exception], None]) -> None:
        self.rank = job.rank
        # The store serves all ranks, so in a large job each asks less often.
        self.poll_s = 0.2 + job.world_size / 2000
        self.job_id: str | None = None
        self.orders: LeaderMessage | None = None
        self.answer: MetricsMessage | None = None
        self.call = 0
        self.heard = False
        self.peers: dict[int, Peer] = {}
        self.touched_at = clock.now()
        self.stopped = False
        self._job = job
        self._on_error = on_error
        self._tasks: deque[Callable[[StoreKeys], object]] = deque()
        self._orders: bytes | None = None
        self._ended = False
        self._stopping = False
        # These three go with the lock.
        self._waiters = 0
        self._waiting_gap = Backoff(0.001 + job.world_size / 50_000, 1.3, longest=self.poll_s / 4)
        self._calls_started = 0
        self._wake = Flag()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._thread = threading.Thread(target=self._run, name="utilcallbacks-store", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Ends the thread. What is queued is still sent, unless the store is stuck."""
        self._stopping = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(_STOP_TIMEOUT_S)

    @property
    def leads(self) -> bool:
        return self.rank == 0 or (self.orders is not None and self.orders.leader == self.rank)

    @property
    def out_of_touch(self) -> bool:
        return self.stopped or clock.now() - self.touched_at > _OUT_OF_TOUCH_S + self.poll_s

    def wait(self, done: Callable[[], object], seconds: float) -> bool:
        """Returns whether `done` came true in time. The store is asked more often meanwhile."""
        with self._lock:  # an interrupt could leave the condition's own `with` holding it
            if not done() and not self.out_of_touch:
                self._waiters += 1
                self._waiting_gap.reset()
                self._wake.set()
                try:
                    self._changed.wait_for(lambda: done() or self.stopped, seconds)
                finally:
                    self._waiters -= 1
            return bool(done())

    def send(self, messages: dict[str, bytes], last: bool = False) -> None:
        """Queues this rank's messages, by slot. After the `last`, it looks out for `heard`."""
        if messages:
            self._ended = last
            self._queue(lambda keys: keys.send(messages))

    def publish(self, key: str, message: object) -> None:
        """Queues a message of the leader's."""
        self._queue(lambda keys: keys.store.put(key, pack(message)))

    def linger(self) -> None:
        """Queues a wait for the others to leave. The store may go as soon as rank 0's fit ends."""
        self._queue(_await_others)

    def start_roll_call(self) -> int:
        """Asks every rank where it is. Returns the number that their answers will have."""
        with self._lock:
            self._calls_started = max(self._calls_started, self.call) + 1
            self._queue(lambda keys: keys.store.add("call", 1))
            return self._calls_started

    def claim(self) -> None:
        """Takes the lead, unless another rank has since the orders were last read."""
        seen = self._orders
        self._queue(lambda keys: keys.store.swap("orders", seen, pack(LeaderMessage(self.rank))))

    def _queue(self, task: Callable[[StoreKeys], object]) -> None:
        if not self.out_of_touch or len(self._tasks) < _MAX_UNSENT:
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

    def _exchange(self, keys: StoreKeys) -> None:
        self.job_id = keys.store.swap("id", None, secrets.token_hex(4).encode()).decode()
        while True:
            self._wake.clear()
            stopping = self._stopping
            while self._tasks:
                self._tasks.popleft()(keys)
            if stopping:
                break
            self._read(keys)
            with self._changed:
                self.touched_at = clock.now()
                self._waiting_gap.advance()
                self._changed.notify_all()
            if self.orders and self.orders.closed and not self.leads:
                break  # the leader lingers until this rank has left
            self._wake.wait(self._waiting_gap.gap if self._waiters else self.poll_s)
        keys.leave(self.leads)

    def _read(self, keys: StoreKeys) -> None:
        """Publishes what the store holds now.

        The roll call is read first, so a rank that answers one has the orders from before it.
        """
        store = keys.store
        call = int(store.peek("call") or 0)
        orders = store.peek("orders")
        if self.rank == 0 and (orders is None or unpack(orders, LeaderMessage).leader):
            store.put("orders", orders := pack(LeaderMessage(0)))
        if orders and orders != self._orders:
            self._orders = orders
            self.orders = unpack(orders, LeaderMessage)
        self.call = call
        if self.leads:
            self.peers = keys.read(self.peers)
        elif self._ended:
            self.heard = store.peek(f"{self.rank}/heard") is not None
        elif self._waiters and (answer := store.peek("answer")):
            self.answer = unpack(answer, MetricsMessage)


def _await_others(keys: StoreKeys) -> None:
    deadline = clock.now() + _LINGER_S
    while not keys.others_have_left() and clock.now() < deadline:
        time.sleep(_LINGER_POLL_S)
