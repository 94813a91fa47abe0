"""Watches the cards of a program that has no monitor inside it, for `utilcallbacks run`."""

import logging
import os
import secrets
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from .._version import __version__
from ..analysis.run import Run
from ..analysis.totals import highest
from ..collectors.gpu import GpuAggregator
from ..hardware.machine import survey
from ..hardware.nvml import Nvml
from ..hardware.sampler import GpuSampler
from ..hardware.tenants import Tenancy, Tenants
from ..monitor.options import Options
from ..outputs import outside, text
from ..outputs.console import Console
from ..outputs.metrics import Stretch, card_metrics, core_metrics
from ..records.encoding import encodable
from ..records.entries import AnyEntry
from ..records.environment import Machine
from ..records.events import FORMAT, FORMAT_VERSION, Degraded, End, Epoch, Start
from ..records.gpus import Gpus, GpuUse
from ..records.masking import mask_text
from ..records.timing import Window
from ..records.writer import RecordWriter
from ..rules.diagnose import diagnose
from ..runtime import clock
from ..runtime.guard import Guard

ADAPTER = "command"
_READINGS = "GPU readings"
# Listing processes holds the driver's lock, so it is done often only at first.
_FIRST_LOOK_S = 0.1
_LONGEST_LOOK_S = 2.0
_FIRST_WINDOW_S = 1.0
_LONGEST_WINDOW_S = 30.0
_DRIVER_PATIENCE_S = 1.0


class OutsideWatch:
    """No method raises, or waits long for the driver.

    Time counts from when the program is first seen on a card, which leaves out its start-up.
    Once `superseded` is true, a monitor inside the program reports, and this says nothing.
    """

    def __init__(self, options: Options, superseded: Callable[[], bool]) -> None:
        self._options = options
        self._superseded = superseded
        self._console = Console()
        self._guard = Guard()
        self._guard.on_failure = self._degraded
        self._sampler = GpuSampler(
            options.sample_interval, False, lambda error: self._guard.fail(_READINGS, error)
        )
        self._run = Run(
            Start(
                FORMAT,
                FORMAT_VERSION,
                __version__,
                secrets.token_hex(4),
                time.time(),
                ADAPTER,
                "unknown",
            )
        )
        self._writer: RecordWriter | None = None
        self._machine: Machine | None = None
        self._meter: GpuAggregator | None = None
        self._tenancies: dict[str, Tenancy] = {}
        self._own_bytes: dict[str, int | None] = {}  # the most since the last window
        self._gaps: dict[str, outside.Gaps] = defaultdict(outside.Gaps)
        self._gaps_to: dict[str, float] = {}
        self._started = self._closed_at = self._said_at = clock.now()
        self._ready = threading.Event()
        self._stopped = threading.Event()
        self._lock = threading.RLock()  # never held in a call to the driver

    def start(self) -> None:
        """Call just before the program starts, to tell its processes from earlier ones."""
        threading.Thread(
            target=self._guard.run,
            args=(_READINGS, self._watch),
            name="utilcallbacks-outside",
            daemon=True,
        ).start()
        self._ready.wait(_DRIVER_PATIENCE_S)

    def abandon(self) -> None:
        """Stop, and leave no record."""
        with self._lock:
            self._stopped.set()
            writer, self._writer = self._writer, None
        self._sampler.stop()
        if writer:
            self._guard.always("the record", writer.close)
            self._guard.always("the record", os.remove, writer.path)

    def finish(self, code: int, note: str | None) -> None:
        """`code` is as in `subprocess`, and `note` says why a script got no monitor."""
        if self._superseded():
            self.abandon()
            return
        with self._lock:
            self._stopped.set()
        if self._meter:
            self._sampler.reading.wait(_DRIVER_PATIENCE_S)
        self._sampler.stop()
        self._guard.always("the last readings", self._add_last, code)
        self._guard.always("the log", self._say_last, note)

    def _watch(self) -> None:
        nvml = Nvml()
        try:
            self._machine = survey(nvml)
            tenants = Tenants(nvml, self._machine)
            self._ready.set()
            launched = clock.now()
            delay = _FIRST_LOOK_S
            while self._machine.cards and not self._stopped.wait(delay):
                if self._superseded():
                    self.abandon()
                    return
                self._note(tenants.look())
                delay = min(max((clock.now() - launched) / 20, _FIRST_LOOK_S), _LONGEST_LOOK_S)
        finally:
            self._ready.set()
            nvml.close()

    def _note(self, tenancies: list[Tenancy]) -> None:
        with self._lock:
            if self._stopped.is_set() or not tenancies:
                return
            now = clock.now()
            if self._meter is None:
                self._started = self._closed_at = self._said_at = now
                self._meter = GpuAggregator(self._sampler, now)
                self._meter.steady_from(now)
                self._sampler.start()
                self._open_record()
            if len(tenancies) > len(self._tenancies):
                self._tenancies = {tenancy.device.label: tenancy for tenancy in tenancies}
                self._sampler.watch(tuple(tenancy.device for tenancy in tenancies))
            for label, tenancy in self._tenancies.items():
                self._own_bytes[label] = highest(self._own_bytes.get(label), tenancy.own_bytes)
            due = min(max((now - self._started) / 4, _FIRST_WINDOW_S), _LONGEST_WINDOW_S)
            if now - self._closed_at >= due:
                self._close_window(self._meter, now)
            if now - self._said_at >= self._options.report_interval:
                self._said_at = now
                self._guard.run("the log", self._say_cards, "so far: ")

    def _close_window(self, meter: GpuAggregator, now: float) -> None:
        """The sampler takes this process for the tenant, so its view of neighbours is replaced."""
        readers = self._sampler.readers
        cards = tuple(
            replace(reader.card, listed=self._tenancies[reader.card.device.label].listed)
            for reader in readers
        )
        if cards != self._run.cards:
            self._add(Gpus(cards))
        metered = meter.window(now, [], None)
        window = Window(
            round(now - self._started, 4),
            round(now - self._closed_at, 6),
            input_seen=False,
            measured_s=metered.measured_s,
            busy_s=metered.busy_s,
            cards=tuple(self._with_tenancy(use) for use in metered.cards),
            moments=metered.moments,
        )
        self._closed_at = now
        self._add(window)
        for reader in readers:
            label = reader.card.device.label
            spans = reader.utilization.measured(self._gaps_to.get(label, self._started), now)
            if spans:
                self._gaps[label].add(spans)
                self._gaps_to[label] = spans[-1].end

    def _with_tenancy(self, use: GpuUse) -> GpuUse:
        tenancy = self._tenancies[use.label]
        return replace(
            use,
            own_bytes=self._own_bytes.pop(use.label, None),
            strangers=tenancy.strangers,
            strangers_bytes=tenancy.strangers_bytes,
            strangers_busy_s=0,
        )

    def _add_last(self, code: int) -> None:
        """The whole run is the record's one epoch."""
        now = clock.now()
        end_s = round(now - self._started, 4)
        if self._meter is None:
            self._open_record()
        else:
            self._close_window(self._meter, now)
            cards = self._meter.epoch(now)
            metrics = core_metrics(self._run, Stretch(), cards)
            for label, figures in cards.items() if len(cards) > 1 else ():
                metrics |= card_metrics(label[4:].replace(" slice ", "."), figures)
            self._add(Epoch(0, end_s, metrics))
        if code in (-signal.SIGINT, -signal.SIGTERM):
            self._add(End(end_s, "interrupted"))
        elif code:
            self._add(End(end_s, "failed", f"exit code {code}" if code > 0 else f"signal {-code}"))
        else:
            self._add(End(end_s, "finished"))
        if self._writer:
            self._writer.close()

    def _open_record(self) -> None:
        if folder := self._options.output_dir:
            self._writer = self._guard.run("the record", RecordWriter, folder, self._run.start)
        self._write(self._run.start)
        if self._machine:
            self._add(self._machine)

    def _add(self, entry: AnyEntry) -> None:
        entry = encodable(entry)
        self._run.add(entry)
        self._write(entry)

    def _write(self, entry: AnyEntry) -> None:
        if self._writer:
            self._guard.run("the record", self._writer.write, entry)

    def _say_cards(self, prefix: str = "") -> None:
        for card in self._run.cards:
            label = card.device.label
            use = self._run.uses.get(label, GpuUse(label))
            self._console.say(prefix + outside.card_line(card, use, self._gaps[label]))

    def _say_last(self, note: str | None) -> None:
        self._say_cards()
        for finding in diagnose(self._run, self._guard.run):
            if finding.severity == "warning":
                self._console.say(text.warning(finding), logging.WARNING)
        if not self._run.cards:
            self._console.say(outside.no_card_line(None if self._meter else self._machine))
        if note:
            advice = "Install utilcallbacks for that Python, which must be 3.10 or later."
            self._console.say(text.plain(f"Placement was not seen: {mask_text(note)}. {advice}"))
        else:
            self._console.say(outside.NOT_SEEN)

    def _degraded(self, failure: Degraded) -> None:
        message = f"turned off {failure.part} after an error, and the command goes on"
        self._console.say(text.plain(f"[monitor-degraded] {message}: {failure.error}"))
