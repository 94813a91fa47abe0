"""Cuts the sampler's readings into windows and epochs."""

from bisect import bisect
from collections import defaultdict
from operator import attrgetter
from typing import NamedTuple

from ..analysis.totals import highest
from ..hardware.card import GpuReader, Reading
from ..hardware.sampler import GpuSampler
from ..hardware.utilization import mean
from ..outputs.metrics import GpuMetrics
from ..records.gpus import GpuUse
from ..records.thresholds import LIMITS
from ..records.timing import Moment
from ..records.units import MIB
from .steps import Aside

_SETTLED_AFTER_S = 3.0  # by then the driver's history has replaced the polled readings
_MAX_MOMENTS = 30
_MIN_MOMENT_S = 0.19
_FRESH_S = 2.0
_LONGEST_READING_S = 2.0


class Metered(NamedTuple):
    """The part of a `Window` that comes from the driver."""

    measured_s: float
    busy_s: float
    cards: tuple[GpuUse, ...]
    moments: tuple[Moment, ...]


class GpuAggregator:
    """Used on the training thread. It reads what the sampler has stored, never the driver."""

    def __init__(self, sampler: GpuSampler, started: float) -> None:
        self._sampler = sampler
        self._started = started
        self._counted_to = self._epoch_from = self._epoch_counted_to = self._charted_to = started
        self._uncharted_peak: int | None = None  # of windows too short for a point on the chart
        self._steady_from: float | None = None
        self._set_aside: list[Aside] = []
        self._epoch: dict[str, GpuMetrics] = defaultdict(GpuMetrics)

    def steady_from(self, at: float) -> None:
        self._steady_from = at

    def window(self, now: float, set_aside: list[Aside], peak: int | None) -> Metered:
        """What the driver has reported since the last window."""
        readers = self._sampler.readers
        start = self._counted_to
        known = [
            until for reader in readers if (until := reader.utilization.known_until) > now - 60
        ]
        end = self._counted_to = max(min([now, *known]), start)
        self._set_aside = [aside for aside in self._set_aside + set_aside if aside.last > start]
        measured_s = busy_s = 0.0
        for reader in readers:
            seconds, busy = self._steady_use(reader, start, end)
            measured_s += seconds / len(readers)
            busy_s += busy / len(readers)
        readings = [_drain(reader) for reader in readers]
        uses = tuple(
            self._use(reader, taken, start, end)
            for reader, taken in zip(readers, readings, strict=True)
        )
        self._count_for_epoch(now - _SETTLED_AFTER_S)
        return Metered(
            round(measured_s, 5), round(busy_s, 5), uses, self._moments(end, readings, peak)
        )

    def epoch(self, now: float) -> dict[str, GpuMetrics]:
        """Each card's figures for the epoch that ends now. Close its last window first."""
        self._count_for_epoch(now)
        for reader in self._sampler.readers:
            figures = self._epoch[reader.card.device.label]
            tail = reader.utilization.unreported(self._epoch_from, now, self._started)
            if reader.utilization.known_until < self._started + LIMITS.least_reading_s:
                figures.seconds_at.clear()
                tail = None
            if tail:
                figures.guessed = (tail.end - tail.start, tail.pct)
            if not figures.readings and reader.latest and now - reader.latest.at < _FRESH_S:
                _add_reading(figures, reader.latest)  # an epoch shorter than a tick
        self._epoch_from = now
        taken, self._epoch = self._epoch, defaultdict(GpuMetrics)
        return taken

    def lately(self, seconds: float) -> dict[str, GpuMetrics]:
        """Each card's utilization and memory over the last while, for an interim line."""
        cards: dict[str, GpuMetrics] = defaultdict(GpuMetrics)
        for reader in self._sampler.readers:
            figures = cards[reader.card.device.label]
            until = reader.utilization.known_until
            for span in reader.utilization.measured(max(until - seconds, self._started), until):
                figures.seconds_at[span.pct] += span.end - span.start
            if reader.latest:
                _add_reading(figures, reader.latest)
        return cards

    def _steady_use(self, reader: GpuReader, start: float, end: float) -> tuple[float, float]:
        """The steady seconds that were measured, and for how many of them the card was busy.

        A reading is a mean, so a pause cannot be cut out of it. Tracing adds time but no kernel:
        its time is taken off, and all the work stays. The reading in which the warm-up ended is
        left out.
        """
        if self._steady_from is None:
            return 0, 0
        if start < self._steady_from + _LONGEST_READING_S:
            since = reader.utilization.measured(self._steady_from, end)
            start = max(start, since[0].end if since else end)
        seconds = busy_s = 0.0
        for first, last in self._between_compiles(start, end):
            measured, busy = _busy(reader, first, last)
            seconds = seconds + measured
            busy_s = busy_s + busy
        for first, last, traced in self._set_aside:
            if traced and first < end and last > start:
                seconds -= _busy(reader, max(first, start), min(last, end))[0]
        seconds = max(seconds, 0)
        return seconds, min(busy_s, seconds)

    def _between_compiles(self, start: float, end: float) -> list[tuple[float, float]]:
        compiles = (aside for aside in self._set_aside if not aside.traced)
        stretches = []
        reached = start
        for first, last, _ in [*compiles, Aside(end, end)]:
            if min(first, end) > reached:
                stretches.append((reached, min(first, end)))
            reached = max(reached, last)
        return stretches

    def _count_for_epoch(self, until: float) -> None:
        if until > self._epoch_counted_to:
            for reader in self._sampler.readers:
                seconds_at = self._epoch[reader.card.device.label].seconds_at
                for span in reader.utilization.measured(self._epoch_counted_to, until):
                    seconds_at[span.pct] += span.end - span.start
            self._epoch_counted_to = until

    def _use(self, reader: GpuReader, readings: list[Reading], start: float, end: float) -> GpuUse:
        label = reader.card.device.label
        for reading in readings:
            _add_reading(self._epoch[label], reading)
        if not readings and reader.latest:
            readings = [reader.latest._replace(seconds=0)]
        slowed = [reading for reading in readings if _is_slowed(reading, reader)]
        looks = [(r.seconds, r.neighbours) for r in readings if r.neighbours]
        reasons = 0
        for reading in slowed:
            reasons |= reading.throttle_reasons
        measured_s, busy_s = _busy(reader, start, end)
        return GpuUse(
            label,
            round(measured_s, 5),
            round(busy_s, 5),
            highest(*(reading.used_bytes for reading in readings)),
            highest(*(look.own_bytes for _, look in looks)),
            sum(reading.seconds for reading in slowed),
            reasons,
            min((reading.clock_mhz for reading in slowed if reading.clock_mhz), default=None),
            highest(*(reading.temperature_c for reading in slowed)),
            max((look.strangers for _, look in looks), default=0),
            max((look.strangers_bytes for _, look in looks), default=0),
            sum(seconds * min(look.strangers_pct, 100) / 100 for seconds, look in looks),
        )

    def _moments(
        self, end: float, readings: list[list[Reading]], peak: int | None
    ) -> tuple[Moment, ...]:
        start = self._charted_to
        readers = self._sampler.readers
        count = min(int((end - start) / _MIN_MOMENT_S), _MAX_MOMENTS)
        peak = highest(peak, self._uncharted_peak)
        self._uncharted_peak = None
        if not count or not readers:
            self._uncharted_peak = peak
            return ()
        self._charted_to = end
        width = (end - start) / count
        moments = []
        for first in (start + index * width for index in range(count)):
            util = mean(s for r in readers for s in r.utilization.measured(first, first + width))
            nearest = [
                _nearest(taken, first + width) or r.latest
                for r, taken in zip(readers, readings, strict=True)
            ]
            used = sum(reading.used_bytes or 0 for reading in nearest if reading)
            moments.append(
                Moment(
                    round(first + width - self._started, 2),
                    None if util is None else round(util, 1),
                    None if peak is None else round(peak / MIB, 1),
                    round(used / MIB, 1) or None,
                )
            )
        return tuple(moments)


def _drain(reader: GpuReader) -> list[Reading]:
    return [reader.readings.popleft() for _ in range(len(reader.readings))]


def _nearest(readings: list[Reading], at: float) -> Reading | None:
    after = bisect(readings, at, key=attrgetter("at"))
    around = readings[max(after - 1, 0) : after + 1]
    return min(around, key=lambda reading: abs(reading.at - at), default=None)


def _busy(reader: GpuReader, start: float, end: float) -> tuple[float, float]:
    spans = reader.utilization.measured(start, end)
    seconds = sum(span.end - span.start for span in spans)
    return seconds, seconds * (mean(spans) or 0) / 100


def _is_slowed(reading: Reading, reader: GpuReader) -> bool:
    """Some laptops give a thermal reason all the time, at their full clock."""
    full = reader.card.max_clock_mhz
    return bool(reading.throttle_reasons) and not (full and (reading.clock_mhz or 0) >= full)


def _add_reading(figures: GpuMetrics, reading: Reading) -> None:
    figures.readings += 1
    figures.used_bytes = highest(figures.used_bytes, reading.used_bytes)
    figures.temperature_c = highest(figures.temperature_c, reading.temperature_c)
    for name in ("power_w", "clock_mhz", "sm_active_pct", "tensor_active_pct"):
        if (value := getattr(reading, name)) is not None:
            weight = max(reading.seconds, 1e-3)
            total, seconds = figures.sums.get(name, (0.0, 0.0))
            figures.sums[name] = (total + value * weight, seconds + weight)
