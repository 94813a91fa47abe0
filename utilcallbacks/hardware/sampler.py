"""The background thread that owns NVML. No other thread ever waits for the driver."""

import math
import threading
from collections.abc import Callable

from ..records.environment import Machine
from ..records.gpus import OtherGpu
from ..records.placement import Device
from ..runtime import clock, gil
from ..runtime.flag import Flag
from .card import GpuReader
from .machine import survey
from .nvml import Nvml
from .others import OtherGpuReader
from .utilization import mean

_AFTER_PUBLICATION_S = 0.012  # the driver's period wanders by a few milliseconds
_STOP_PATIENCE_S = 0.25
_STARVED_S = 0.007  # a thread that wakes this late will wait as long again after each call


class GpuSampler:
    """Surveys the machine, then reads the cards it is told to `watch` until it is stopped."""

    def __init__(
        self, interval: float, detailed: bool, on_error: Callable[[Exception], None]
    ) -> None:
        self.machine: Machine | None = None
        self.readers: list[GpuReader] = []
        self.other_cards: tuple[OtherGpu, ...] = ()
        self.failed = False
        self.surveyed = Flag()
        self.reading = Flag()  # set once the cards have been read for the first time
        self._interval = interval
        self._detailed = detailed
        self._on_error = on_error
        self._devices: tuple[Device, ...] = ()
        self._wake = Flag()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="utilcallbacks-sampler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def watch(self, devices: tuple[Device, ...]) -> None:
        self._devices = devices
        self._wake.set()

    def stop(self) -> None:
        """A thread that is stuck in the driver is left to end, and to shut NVML down, by itself."""
        self._stopped = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(_STOP_PATIENCE_S)
        gil.relax(self)

    def recent_util_pct(self, seconds: float) -> float | None:
        """The cards' mean utilization of late."""
        now = clock.now()
        return mean(s for r in self.readers for s in r.utilization.measured(now - seconds, now))

    def used_bytes(self) -> int | None:
        """What the cards held at the latest reading, for all processes."""
        return sum(r.latest.used_bytes or 0 for r in self.readers if r.latest) or None

    def _run(self) -> None:
        nvml = Nvml()
        try:
            self.machine = survey(nvml)
            self.surveyed.set()
            self._sample(nvml, OtherGpuReader(nvml, self.machine))
        except Exception as error:  # nothing above this thread could catch it
            self.failed = True
            self._on_error(error)
        finally:
            gil.relax(self)
            self.surveyed.set()
            self.reading.set()
            for reader in self.readers:
                reader.close()
            nvml.close()

    def _sample(self, nvml: Nvml, others: OtherGpuReader) -> None:
        delay: float | None = None
        due: float | None = None
        while True:
            slept_at = clock.now()
            if self._wake.wait(delay):
                self._wake.clear()
            if self._stopped:
                return
            if delay is not None and clock.now() - slept_at - delay > _STARVED_S:
                gil.hurry(self)
            known = {reader.card.device for reader in self.readers}
            readers = self.readers + [
                GpuReader(nvml, device, self._interval, self._detailed)
                for device in self._devices
                if device not in known
            ]
            for reader in readers:
                on_time = due is not None and abs(clock.now() - due) < 0.04
                if not self._stopped:
                    reader.read(in_step=on_time and reader is readers[0])
            self.readers = readers
            self.reading.set()
            if not self._stopped:
                others.read([reader.card for reader in readers])
                self.other_cards = others.cards
            due = self._next_publication()
            delay = self._interval if due is None else max(due - clock.now(), 0)
            gil.relax(self)

    def _next_publication(self) -> float | None:
        """Polling just after the driver publishes halves the time that an epoch's end lacks."""
        if not self.readers:
            return None
        series = self.readers[0].utilization
        now = clock.now()
        published = series.published_at
        period = series.period
        if published is None or now - published > 5 or self._interval < 0.75 * period:
            return None
        earliest = now + max(self._interval - period, 0) + 0.02
        return (
            published + math.ceil((earliest - published) / period) * period + _AFTER_PUBLICATION_S
        )
