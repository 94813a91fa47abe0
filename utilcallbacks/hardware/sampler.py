"""The background thread that reads the GPUs, so that a slow driver cannot hold training up."""

import math
import random
import threading
from collections.abc import Callable

from ..records.environment import Machine
from ..records.gpus import OtherGpu
from ..records.placement import Device
from ..runtime import clock, gil
from ..runtime.flag import Flag
from . import vendors
from .backend import GpuBackend
from .machine import survey
from .other_gpus import OtherGpuReader
from .reader import GpuReader
from .utilization import mean

_STOP_TIMEOUT_S = 0.25
# A thread that wakes this late will wait as long again after each call.
_STARVED_S = 0.007 + clock.WAIT_TICK_S
_AFTER_PUBLICATION_S = 0.012  # the driver's period wanders by a few milliseconds
_ON_TIME_S = 0.04  # a poll this close to its due time counts as just after the publication
_MIN_SLEEP_S = 0.02
_MAX_PUBLICATION_AGE_S = 5.0  # an older one no longer tells when the next will come
_INSTANTS_A_READING = 8
_JITTER = 0.5  # of the time between two of them, either way
_SPARSE_INTERVAL_S = 2.0  # a driver's history holds several times as much
_SPARSE_FACTOR = 10  # or this many times the interval, if that is less
_CATCH_UP_S = 0.05  # the history takes 1.5 ms to read


class GpuSampler:
    """Surveys the machine, then reads the GPUs that it is told to `watch` until it is stopped.

    Its thread owns the backend and the readers. It publishes `machine`, `readers`, `other_gpus`
    and `failed` by replacing them with immutable values, which any thread may read. The caller
    hands devices and the request to stop over in the same way. The callbacks run on the sampler's
    thread. `on_woken` runs after each sleep, before any call that gives up the GIL, and `on_read`
    after each reading of the GPUs. `step` gives a number that is another in each step of the run.
    """

    def __init__(
        self,
        interval: float,
        detailed: bool,
        on_error: Callable[[Exception], None],
        on_woken: Callable[[], object] = lambda: None,
        on_read: Callable[[tuple[GpuReader, ...]], object] = lambda readers: None,
        step: Callable[[], int] = lambda: 0,
    ) -> None:
        self._interval = interval
        self._detailed = detailed
        self._on_error = on_error
        self._on_woken = on_woken
        self._on_read = on_read
        self._step = step
        self._random = random.Random(0)  # not the user's stream
        self._thread = threading.Thread(target=self._run, name="utilcallbacks-sampler", daemon=True)

        # Written by the sampler's thread.
        self.machine: Machine | None = None
        self.readers: tuple[GpuReader, ...] = ()
        self.other_gpus: tuple[OtherGpu, ...] = ()
        self.failed = False
        self.surveyed = Flag()  # set once `machine` is known, or never will be
        self.reading = Flag()  # set once the GPUs have been read for the first time
        self._finished = Flag()
        self.is_sparse = False
        self._has_read = Flag()

        # Written by the caller.
        self._devices: tuple[Device, ...] = ()
        self._stopped = False
        self._may_be_sparse = False
        self._asked_at = (-math.inf, -math.inf)  # the two latest times
        self._wake = Flag()

    def start(self) -> None:
        self._thread.start()

    def watch(self, devices: tuple[Device, ...]) -> None:
        """Read these devices from now on, as well as those that are read already."""
        self._devices = devices
        self._wake.set()

    def set_sparse(self, sparse: bool) -> None:
        """Lets the GPUs be read seldom, as long as their drivers keep a history."""
        self._may_be_sparse = sparse
        if self.is_sparse and not sparse:
            self._wake.set()

    def ask_for_reading(self) -> bool:
        """Has sparse readings brought up to date. Returns whether they need it.

        While it is called more often than they would come, readings are not sparse.
        """
        now = clock.now()
        self._asked_at = (self._asked_at[1], now)
        is_behind = self.is_sparse and now - self.known_until > self._interval
        if is_behind:
            self._has_read.clear()
            self._wake.set()
        return is_behind

    def catch_up(self) -> None:
        """Like `ask_for_reading`, and gives the driver a moment to answer."""
        if self.ask_for_reading():
            self._has_read.wait(_CATCH_UP_S)

    def stop(self) -> None:
        """End the thread. If it is stuck in a driver, it is left to end and clean up by itself."""
        self._stopped = True
        self._wake.set()
        if self._thread.is_alive() and self._finished.wait(_STOP_TIMEOUT_S):
            self._thread.join(_STOP_TIMEOUT_S)
        gil.relax(self)

    def recent_util_pct(self, seconds: float) -> float | None:
        """The GPUs' mean utilization over the last `seconds`. Any thread may call it."""
        now = clock.now()
        return self.util_pct(now - seconds, now)

    def util_pct(self, start: float, end: float) -> float | None:
        """The same between two times."""
        return mean([span for r in self.readers for span in r.utilization.measured(start, end)])

    @property
    def known_until(self) -> float:
        """The time up to which every GPU's utilization has been read."""
        return min([reader.utilization.known_until for reader in self.readers], default=0.0)

    def used_bytes(self) -> int | None:
        """What the GPUs held at the latest reading, for all processes. Any thread may call it."""
        readings = [reader.latest for reader in self.readers]
        return sum(reading.used_bytes or 0 for reading in readings if reading) or None

    def _run(self) -> None:
        backend = GpuBackend()  # the empty one, in case opening fails
        try:
            backend = vendors.open_backend()
            self.machine = survey(backend)
            self.surveyed.set()
            self._sample(backend, OtherGpuReader(backend, self.machine))
        except Exception as error:  # nothing above this thread could catch it
            self.failed = True
            self._on_error(error)
        finally:
            gil.relax(self)
            self.surveyed.set()
            self.reading.set()
            for reader in self.readers:
                reader.close()
            backend.close()
            self._finished.set()

    def _sample(self, backend: GpuBackend, others: OtherGpuReader) -> None:
        delay: float | None = None  # at first, wait for `watch`
        due: float | None = None
        while True:
            self._sleep(delay)
            if self._stopped:
                return
            self._read_gpus(backend, due)
            if not self._stopped:
                self.other_gpus = others.read([reader.gpu for reader in self.readers])
            self.is_sparse = self._can_be_sparse()
            interval = self._sparse_interval if self.is_sparse else self._interval
            due = self._next_publication(interval)
            delay = interval if due is None else max(due - clock.now(), 0)
            gil.relax(self)
            if self._reads_instants():
                delay = self._poll_instants()

    @property
    def _sparse_interval(self) -> float:
        return max(min(_SPARSE_FACTOR * self._interval, _SPARSE_INTERVAL_S), self._interval)

    def _can_be_sparse(self) -> bool:
        """Power and the other sensors have no history, so `detailed` readings never are."""
        is_asked_often = clock.now() - self._asked_at[0] < self._sparse_interval
        if not self._may_be_sparse or self._detailed or is_asked_often:
            return False
        return all(reader.can_be_sparse for reader in self.readers)

    def _sleep(self, seconds: float | None) -> None:
        """Sleep unless woken. After oversleeping, ask for the GIL more urgently for one tick.

        Do so too for an instantaneous reading. It would otherwise be put off until the training
        thread gives the GIL up, which is mostly when that waits for a busy GPU.
        """
        started = clock.now()
        if self._wake.wait(seconds):
            self._wake.clear()
        self._on_woken()
        overslept = seconds is not None and clock.now() - started - seconds > _STARVED_S
        if (overslept or self._reads_instants()) and not self._stopped:
            gil.hurry(self)
        if overslept:
            for reader in self.readers:
                reader.note_late(self._step())

    def _read_gpus(self, backend: GpuBackend, due: float | None) -> None:
        """Read each GPU once. A new reader is published only after its first reading."""
        known = {reader.gpu.device for reader in self.readers}
        readers = self.readers + tuple(
            GpuReader(backend, device, interval=self._interval, detailed=self._detailed)
            for device in self._devices
            if device not in known
        )
        for reader in readers:
            on_time = due is not None and abs(clock.now() - due) < _ON_TIME_S
            if not self._stopped:
                just_published = on_time and reader is readers[0]
                reader.read(just_published=just_published, sparse=self.is_sparse)
        self.readers = readers
        self._on_read(readers)
        self.reading.set()
        self._has_read.set()

    def _reads_instants(self) -> bool:
        return any(reader.wants_instants for reader in self.readers)

    def _poll_instants(self) -> float:
        """Poll all through the interval, and return the time that is left until the next reading.

        At an even pace, the polls could hit the same part of every step.
        """
        mean_gap_s = self._interval / _INSTANTS_A_READING
        *gaps, last_gap_s = (
            mean_gap_s * self._random.uniform(1 - _JITTER, 1 + _JITTER)
            for _ in range(_INSTANTS_A_READING)
        )
        for gap_s in gaps:
            self._sleep(gap_s)
            if self._stopped:
                return 0
            for reader in self.readers:
                reader.poll_instant()
            gil.relax(self)
        return last_gap_s

    def _next_publication(self, interval: float) -> float | None:
        """When to poll next, so as to come just after the first GPU's driver has published.

        That halves the time at an epoch's end that has no reading yet. None if the driver's rhythm
        is unknown, or slower than the polls.
        """
        if not self.readers:
            return None
        series = self.readers[0].utilization
        now = clock.now()
        published = series.published_at
        period = series.period
        if published is None or now - published > _MAX_PUBLICATION_AGE_S:
            return None
        if interval < 0.75 * period:
            return None
        earliest = now + max(interval - period, 0) + _MIN_SLEEP_S
        periods = math.ceil((earliest - published) / period)
        return published + periods * period + _AFTER_PUBLICATION_S
