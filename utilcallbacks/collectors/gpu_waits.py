"""Finds for how long the GPU waits while the host is in a phase other than the step.

No such phase is meant to launch work. So with an event recorded at each end of a visit to it, the
device's time between the two is the time for which the device had nothing to do.

An event costs microseconds, so not every visit is timed. A phase has a few timed at first, and a
few more after each long visit: many, if that visit was a real share of the time since the last
long one. After the first 200 long visits, one in 13 is timed, and the rest are assumed to match.
"""

from ..engines.base import DeviceStream
from ..records.thresholds import LIMITS
from ..runtime import clock
from .pending import PendingSpans, Timestamp

_FEW_VISITS = 3
_MANY_VISITS = 200
_REAL_SHARE = 0.02  # a long visit that is less than this was a hiccup of the system's
_ALL_TIMED_UNTIL = 200
_THEN_ONE_IN = 13  # a prime, since a loader's workers deliver in turns
_NEGLIGIBLE_S = LIMITS.min_wait_s / 20
_NEWEST_WEIGHT = 0.1


class GpuWaits:
    """The GPU's waits in one phase since the last window, and which of its visits to time."""

    __slots__ = (
        "_last_long_visit_at",
        "_long_visits",
        "_timed_s",
        "_timed_wait_s",
        "_visit_wait_s",
        "count",
        "is_in_long_visit",
        "longest_s",
        "queued_s",
        "seconds",
        "visits_to_time",
    )

    def __init__(self, timed: bool) -> None:
        self.visits_to_time = _FEW_VISITS if timed else 0
        self.queued_s = 0.0  # for how long the GPU still worked in the latest timed visit
        self.is_in_long_visit = False  # a phase inside it has cut the visit, which has been counted
        self._visit_wait_s = 0.0
        self._timed_s = 0.0
        self._timed_wait_s = 0.0
        self._long_visits = 0
        self._last_long_visit_at = clock.now()
        self.reset()

    def reset(self) -> None:
        self.count = 0
        self.seconds = 0.0
        self.longest_s = 0.0

    def add(self, seconds: float, resumes: bool = False) -> None:
        """Adds a visit's wait or, if it `resumes` the latest visit, more of that one's."""
        self.count += not resumes
        self.seconds += seconds
        self._visit_wait_s = seconds + (self._visit_wait_s if resumes else 0)
        self.longest_s = max(self.longest_s, self._visit_wait_s)

    def add_timed(self, visit_s: float, waited_s: float, resumes: bool) -> None:
        """Adds a wait that events have measured, and learns from it for the untimed visits."""
        self.add(waited_s, resumes)
        self.queued_s = visit_s - waited_s
        if waited_s > _NEGLIGIBLE_S:
            self._timed_s = (1 - _NEWEST_WEIGHT) * self._timed_s + visit_s
            self._timed_wait_s = (1 - _NEWEST_WEIGHT) * self._timed_wait_s + waited_s

    def add_untimed(self, visit_s: float) -> None:
        """Adds a visit that left the GPU idle.

        At first all of it counts. That is an upper bound, which the rules cap with the driver's
        idle time.
        """
        share = self._timed_wait_s / self._timed_s if self._is_thinned else 1
        self.add(visit_s * share, self.is_in_long_visit)

    def note_long_visit(self, now: float, visit_s: float) -> None:
        """Decides, as a long visit ends, how many of the next visits are timed."""
        recurs = visit_s >= _REAL_SHARE * (now - self._last_long_visit_at)
        self._last_long_visit_at = now
        self._long_visits += 1
        self.visits_to_time = _MANY_VISITS if recurs else _FEW_VISITS
        if self._is_thinned and self._long_visits % _THEN_ONE_IN:
            self.visits_to_time = 0

    @property
    def _is_thinned(self) -> bool:
        return self._long_visits > _ALL_TIMED_UNTIL and self._timed_s > 0


class GpuWaitTimer:
    """Records the events around visits, and adds each wait to its phase's `GpuWaits`.

    It also holds the device's stream, which any thread may read.
    """

    def __init__(self) -> None:
        self.stream = DeviceStream()
        self._stream_has_answered = False
        self._visit_start: Timestamp | None = None
        self._pending: PendingSpans[tuple[GpuWaits, float, bool]] = PendingSpans(_add_timed)

    def use_stream(self, stream: DeviceStream) -> None:
        self.stream = stream

    def lacks_stream(self) -> bool:
        """Whether nothing tells when the GPU is idle, so that a wait is all of a long visit."""
        self._stream_has_answered = self._stream_has_answered or self.stream.is_idle() is not None
        return not self._stream_has_answered

    def timestamp(self, now: float) -> Timestamp | None:
        """Records an event. Returns None where the device has none."""
        timestamp = Timestamp.record(self.stream, now)
        return None if timestamp.event is None else timestamp

    def after_short_visit(self, old: GpuWaits, new: GpuWaits, now: float) -> None:
        """The host has gone on to `new`, from a step or a visit too short to matter."""
        old.visits_to_time = max(old.visits_to_time - 1, 0)
        self._visit_start = self.timestamp(now) if new.visits_to_time else None

    def after_long_visit(self, old: GpuWaits, new: GpuWaits, now: float, visit_s: float) -> None:
        """The host has gone on to `new`, from a visit in which the GPU may have waited."""
        old.note_long_visit(now, visit_s)
        end = self.measure(old, self._visit_start, now, visit_s)
        self._visit_start = (end or self.timestamp(now)) if new.visits_to_time else None
        self._pending.resolve_if_many()

    def measure(
        self, waits: GpuWaits, start: Timestamp | None, now: float, visit_s: float
    ) -> Timestamp | None:
        """Finds the wait in a visit that has just ended. Returns the event at its end, if any."""
        end = self.timestamp(now) if start else None
        if start and end:
            self._pending.add(start, end, (waits, visit_s, waits.is_in_long_visit))
        elif self.stream.is_idle() is False:
            waits.add(0, waits.is_in_long_visit)
        else:
            waits.add_untimed(visit_s)
        return end

    def resolve(self) -> None:
        """Adds the waits that the device has got past."""
        self._pending.resolve()

    def forget_pending(self) -> None:
        self._pending.clear()

    def close(self) -> None:
        self.stream = DeviceStream()
        self._visit_start = None
        self._pending.clear()


def _add_timed(visit: tuple[GpuWaits, float, bool], waited_s: float) -> None:
    waits, visit_s, resumes = visit
    waits.add_timed(visit_s, min(waited_s, visit_s), resumes)
