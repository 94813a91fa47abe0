"""One card's utilization over time, from a driver that reports late and in slices.

The driver publishes a figure about every 0.2 s for the 0.2 s before. Its history has exact
stamps and is preferred; polled readings fill what the history lacks.
"""

import itertools
import statistics
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

DRIVER_PERIOD_S = 0.2
_MAX_SPANS = 3000  # ten minutes; windows take what they need long before that
_JUMP = 50  # points between two readings that mean a burst began or ended
_STALE_S = 1.0  # a reading says nothing of a time later than this, or than two polls


class Span(NamedTuple):
    """A stretch of `time.perf_counter` with one reading."""

    start: float
    end: float
    pct: float


class Utilization:
    """Written by the sampler's thread and read by the training thread."""

    def __init__(self, interval: float = DRIVER_PERIOD_S) -> None:
        self.period = DRIVER_PERIOD_S
        self.published_at: float | None = None  # the history's latest stamp
        self._interval = interval
        self._history: deque[Span] = deque(maxlen=_MAX_SPANS)
        self._polls: deque[Span] = deque(maxlen=_MAX_SPANS)
        self._lock = threading.Lock()

    def add_history(self, samples: Sequence[tuple[float, float]]) -> None:
        """Add (stamp, percent) pairs, oldest first."""
        gaps = [b[0] - a[0] for a, b in itertools.pairwise(samples) if b[0] > a[0]]
        if len(gaps) >= 3:
            self.period = min(statistics.median(gaps), 1.0)
        with self._lock:
            for stamp, pct in samples:
                last = self.published_at
                if last is not None and stamp <= last:
                    continue
                # Some drivers record nothing while idle, so a long gap is not this sample's.
                joined = last is not None and stamp - last < 1.75 * self.period
                start = last if last is not None and joined else stamp - self.period
                _append(self._history, Span(start, stamp, pct))
                self.published_at = stamp

    def add_poll(self, at: float, pct: float, in_step: bool = False) -> None:
        """Add a polled reading. `in_step` says that it was taken just after it was published."""
        # Otherwise it is half a period old, on average, and describes the period before that.
        end = at if in_step else at - max(self.period - self._interval / 2, 0)
        with self._lock:
            start = end - 2 * self._interval
            start = max(start, self._polls[-1].end) if self._polls else end - self._interval
            if end > start:
                _append(self._polls, Span(start, end, pct))

    @property
    def known_until(self) -> float:
        with self._lock:
            return max((s[-1].end for s in (self._history, self._polls) if s), default=0.0)

    def measured(self, start: float, end: float) -> list[Span]:
        """The readings between two times, cut to fit. Times with no reading are left out."""
        with self._lock:
            history = _within(self._history, start, end)
            polls = _within(self._polls, start, end)
        spans = []
        reached = start
        for span in [*history, Span(end, end, 0)]:
            if span.start > reached:
                spans += _within(polls, reached, span.start)
            spans.append(span)
            reached = span.end
        return spans[:-1]

    def unreported(self, start: float, end: float, since: float) -> Span | None:
        """A guess for the end of a stretch that the driver has not reported yet.

        `since` is the start of the fit: readings from before it say nothing of training.
        """
        known = self.known_until
        if not since < known < end or end - known > max(_STALE_S, 2 * self._interval):
            return None
        recent = self.measured(max(since, min(start, known) - 2 * self.period, known - 10), known)
        if not recent:
            return None
        values = [span.pct for span in recent]
        low = min(values)
        high = max(values)
        # Count crossings between the low and the high third, so that a burst's edge is one jump.
        levels = [
            v > (low + high) / 2 for v in values if abs(2 * v - low - high) > (high - low) / 3
        ]
        jumps = sum(a != b for a, b in itertools.pairwise(levels))
        if high - low > _JUMP and jumps > 1:
            # Bursts: the next reading could be either extreme, so stay within reach of both.
            guess = min(max(mean(recent) or 0, high - _JUMP), low + _JUMP)
        elif high - low > _JUMP:
            guess = values[-1]
        else:
            guess = statistics.fmean(values[-3:])
        return Span(max(known, start), end, guess)


def mean(spans: Iterable[Span]) -> float | None:
    """The mean over time; None without a reading."""
    weighted = [(span.end - span.start, span.pct) for span in spans]
    seconds = sum(length for length, _ in weighted)
    return sum(length * pct for length, pct in weighted) / seconds if seconds > 0 else None


def _append(spans: deque[Span], new: Span) -> None:
    """A reading between a low and a high neighbour holds the edge of a burst: place that edge."""
    if len(spans) > 1 and spans[-2].end == spans[-1].start and spans[-1].end == new.start:
        before = spans[-2].pct
        edge = spans[-1]
        if abs(before - new.pct) > _JUMP and 0 < (edge.pct - new.pct) / (before - new.pct) < 1:
            at = edge.start + (edge.end - edge.start) * (edge.pct - new.pct) / (before - new.pct)
            spans[-1] = Span(edge.start, at, before)
            spans.append(Span(at, edge.end, new.pct))
    spans.append(new)


def _within(spans: Sequence[Span], start: float, end: float) -> list[Span]:
    found = []
    for span in reversed(spans):
        if span.end <= start:
            break
        if span.start < end:
            found.append(Span(max(span.start, start), min(span.end, end), span.pct))
    return found[::-1]
