"""Adds the GPU sampler's readings up into windows and epochs."""

from bisect import bisect
from collections import deque
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from ..analysis.totals import highest
from ..hardware.reader import GpuReader, Reading
from ..hardware.sampler import GpuSampler
from ..hardware.utilization import Span, Utilization, mean
from ..outputs.metrics import GpuMetrics
from ..records.gpus import GpuUse, ThrottleReason
from ..records.timing import Moment
from ..records.units import MIB
from .estimate import UtilizationEstimator
from .gpu_totals import GpuTotals
from .step_times import Pause

_SETTLED_AFTER_S = 3.0  # by then the driver's history has replaced the polled readings
_MAX_MOMENTS = 30
_MIN_MOMENT_S = 0.19
_MIN_SPARSE_MOMENT_S = 1.0
_MAX_SUSPENSIONS = 16  # the latest; windows are done with one within a minute
_SILENT_AFTER_S = 60.0  # a GPU that has not reported for this long holds no window back
_MAX_READING_S = 2.0


class GpuWindow(NamedTuple):
    """The part of a `Window` that comes from the driver."""

    measured_s: float = 0
    busy_s: float = 0
    uses: tuple[GpuUse, ...] = ()
    moments: tuple[Moment, ...] = ()
    is_estimate: bool = False
    is_held_up: bool = False


class GpuAggregator:
    """Gives each GPU's utilization, memory and neighbours over a window or an epoch.

    It reads what the sampler and the estimator have published, and never calls the driver.
    """

    def __init__(
        self, sampler: GpuSampler, started: float, estimator: UtilizationEstimator | None = None
    ) -> None:
        self._sampler = sampler
        self._estimator = estimator
        self._started = started
        self._counted_to = started
        self._charted_to = started
        self._uncharted_peak: int | None = None  # of windows too short for a point on the chart
        self._steady_from: float | None = None
        self._pauses: list[Pause] = []
        self._suspensions: deque[tuple[float, float]] = deque(maxlen=_MAX_SUSPENSIONS)
        self._epoch = self._totals_from(started)
        self._interim = self._totals_from(started)
        self._row = self._totals_from(started)

    def steady_from(self, at: float) -> None:
        """The warm-up ended at this time."""
        self._steady_from = at

    def window(self, now: float, pauses: list[Pause], peak: int | None) -> GpuWindow:
        """Returns what the driver has reported since the last window.

        `peak` is the allocator's in that window, for the chart.
        """
        readers = self._sampler.readers
        start = self._counted_to
        known = [
            until
            for reader in readers
            if (until := self._series(reader).known_until) > now - _SILENT_AFTER_S
        ]
        end = self._counted_to = max(min([now, *known]), start)
        self._pauses = [pause for pause in self._pauses + pauses if pause.end > start]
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
        for totals in (self._epoch, self._interim, self._row):
            totals.count_utilization(readers, now - _SETTLED_AFTER_S)
        return GpuWindow(
            measured_s=round(measured_s, 5),
            busy_s=round(busy_s, 5),
            uses=uses,
            moments=self._moments(end, readings, peak),
            is_estimate=any(self._series(reader) is not reader.utilization for reader in readers),
            is_held_up=any(source and source.is_held_up for source in (self._estimator, *readers)),
        )

    def epoch(self, now: float) -> dict[str, GpuMetrics]:
        """Returns each GPU's metrics for the epoch that ends now. Close its last window first."""
        metrics = self.epoch_so_far(now)
        self._note_report(now)
        self._epoch = self._totals_from(now)
        self._interim = self._totals_from(now)
        return metrics

    def epoch_so_far(self, now: float) -> dict[str, GpuMetrics]:
        return self._epoch.read(self._sampler.readers, now)

    def interim(self, now: float) -> dict[str, GpuMetrics]:
        """Returns them for the time since the last call, or since the epoch began."""
        metrics = self._interim.read(self._sampler.readers, now)
        self._note_report(now)
        self._interim = self._totals_from(now)
        return metrics

    def row(self, now: float) -> dict[str, GpuMetrics]:
        """Returns them for the time since the last call, whichever epochs that spans."""
        metrics = self._row.read(self._sampler.readers, now)
        self._note_report(now)
        self._row = self._totals_from(now)
        return metrics

    def leave_out(self, start: float, end: float) -> None:
        """The process was suspended between these times, so the GPU's use then is not the run's."""
        self._suspensions.append((start, end))

    def _totals_from(self, since: float) -> GpuTotals:
        return GpuTotals(since, self._started, self._series, self._measured)

    def _series(self, reader: GpuReader) -> Utilization:
        """The driver's utilization of this GPU, or else the estimate."""
        if self._estimator and self._estimator.stands_in_for(reader):
            return self._estimator.utilization
        return reader.utilization

    def _note_report(self, now: float) -> None:
        if self._estimator:
            self._estimator.note_report(now)

    def _measured(self, reader: GpuReader, start: float, end: float) -> list[Span]:
        series = self._series(reader)
        spans = []
        for first, last in self._suspensions:
            if first < end and last > start:
                spans += series.measured(start, first) if first > start else []
                start = last
        return spans + (series.measured(start, end) if end > start else [])

    def _busy(self, reader: GpuReader, start: float, end: float) -> tuple[float, float]:
        """The seconds that were measured between two times, and how many of them were busy."""
        spans = self._measured(reader, start, end)
        seconds = sum([span.end - span.start for span in spans])
        return seconds, seconds * (mean(spans) or 0) / 100

    def _steady_use(self, reader: GpuReader, start: float, end: float) -> tuple[float, float]:
        """The steady seconds that were measured, and for how many of them the GPU was busy.

        A reading is a mean, so a pause cannot be cut out of it. Tracing adds time but no kernel:
        its time is taken off, and all the work stays. The reading in which the warm-up ended is
        left out.
        """
        if self._steady_from is None:
            return 0, 0
        if start < self._steady_from + _MAX_READING_S:
            since = self._series(reader).measured(self._steady_from, end)
            start = max(start, since[0].end if since else end)
        seconds = busy_s = 0.0
        for first, last in self._between_compiles(start, end):
            measured, busy = self._busy(reader, first, last)
            seconds = seconds + measured
            busy_s = busy_s + busy
        for first, last, traced in self._pauses:
            if traced and first < end and last > start:
                seconds -= self._busy(reader, max(first, start), min(last, end))[0]
        seconds = max(seconds, 0)
        return seconds, min(busy_s, seconds)

    def _between_compiles(self, start: float, end: float) -> list[tuple[float, float]]:
        compiles = (pause for pause in self._pauses if not pause.traced)
        stretches = []
        reached = start
        for first, last, _ in [*compiles, Pause(end, end)]:
            if min(first, end) > reached:
                stretches.append((reached, min(first, end)))
            reached = max(reached, last)
        return stretches

    def _use(self, reader: GpuReader, readings: list[Reading], start: float, end: float) -> GpuUse:
        label = reader.gpu.device.label
        for reading in readings:
            for totals in (self._epoch, self._interim, self._row):
                totals.add_reading(label, reading)
        if not readings and reader.latest:
            readings = [reader.latest._replace(seconds=0)]
        slowed = [reading for reading in readings if reading.is_slowed]
        processes = [(r.seconds, r.processes) for r in readings if r.processes]
        reasons = ThrottleReason.NONE
        for reading in slowed:
            reasons |= reading.throttle_reasons
        measured_s, busy_s = self._busy(reader, start, end)
        return GpuUse(
            label=label,
            measured_s=round(measured_s, 5),
            busy_s=round(busy_s, 5),
            used_bytes=highest(*(reading.used_bytes for reading in readings)),
            own_bytes=highest(*(seen.own_bytes for _, seen in processes)),
            throttled_s=sum(reading.seconds for reading in slowed),
            throttle_reasons=int(reasons),
            throttled_clock_mhz=_mean_clock_mhz(slowed),
            throttled_temperature_c=highest(*(reading.temperature_c for reading in slowed)),
            strangers=max((seen.strangers for _, seen in processes), default=0),
            strangers_bytes=max((seen.strangers_bytes for _, seen in processes), default=0),
            strangers_busy_s=sum(
                seconds * min(seen.strangers_pct, 100) / 100 for seconds, seen in processes
            ),
            healthy_clock_mhz=readings[-1].healthy_clock_mhz if readings else None,
        )

    def _moments(
        self, end: float, readings: list[list[Reading]], peak: int | None
    ) -> tuple[Moment, ...]:
        """The points of the report's chart, up to `end`."""
        start = self._charted_to
        readers = self._sampler.readers
        shortest_s = _MIN_SPARSE_MOMENT_S if self._sampler.is_sparse else _MIN_MOMENT_S
        count = min(int((end - start) / shortest_s), _MAX_MOMENTS)
        peak = highest(peak, self._uncharted_peak)
        self._uncharted_peak = None
        if not count or not readers:
            self._uncharted_peak = peak
            return ()
        self._charted_to = end
        width = (end - start) / count
        series = [self._series(reader) for reader in readers]
        moments = []
        for first in (start + index * width for index in range(count)):
            util = mean([span for one in series for span in one.measured(first, first + width)])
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
    if len(around) < 2:
        return around[0] if around else None
    return around[0] if at - around[0].at <= around[1].at - at else around[1]


def _mean_clock_mhz(readings: list[Reading]) -> int | None:
    clocks = [reading.clock_mhz for reading in readings if reading.clock_mhz]
    return round(fmean(clocks)) if clocks else None
