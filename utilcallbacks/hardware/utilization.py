"""One GPU's utilization over time, from a driver that reports late and in slices.

The driver publishes a value about every 0.2 s for the 0.2 s before. Its history has exact
times and is preferred; polled readings fill what the history lacks.
"""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_DEFAULT_PERIOD_S = 0.2
_MAX_PERIOD_S = 1.0
_MAX_SPANS = 3000  # ten minutes; windows take what they need long before that
_BURST_PCT = 50  # a difference between two readings that means a burst began or ended
_STALE_S = 1.0  # a reading says nothing of a time later than this, or than two polls
_MAX_GUESS_BASIS_S = 10.0
_MIN_KEPT_S = 3.0  # a history reaches back further than this


class Span(NamedTuple):
    """A stretch of `clock.now()` with one reading."""

    start: float
    end: float
    pct: float


class Utilization:
    """The series of one GPU's utilization.

    Only one thread adds to it. Each addition publishes a new tuple of spans, so any
    thread may query the series without a lock. `interval` is the time between polls.
    """

    def __init__(self, interval: float = _DEFAULT_PERIOD_S) -> None:
        self.period = _DEFAULT_PERIOD_S  # between the driver's publications
        self.published_at: float | None = None  # the time of the history's newest sample
        self._interval = interval
        self._history: tuple[Span, ...] = ()
        self._polls: tuple[Span, ...] = ()

    def add_history(self, samples: Sequence[tuple[float, float]]) -> None:
        """Add the driver's (time, percent) samples, oldest first. Known ones are skipped."""
        gaps = [b[0] - a[0] for a, b in itertools.pairwise(samples) if b[0] > a[0]]
        if len(gaps) >= 3:
            self.period = min(statistics.median(gaps), _MAX_PERIOD_S)
        spans = []
        for at, pct in samples:
            last = self.published_at
            if last is not None and at <= last:
                continue
            # Some drivers record nothing while idle, so a long gap is not this sample's.
            follows_last = last is not None and at - last < 1.75 * self.period
            start = last if last is not None and follows_last else at - self.period
            spans.append(Span(start, at, pct))
            self.published_at = at
        self._history = _extended(self._history, spans)

    def add_poll(self, at: float, pct: float, just_published: bool = False) -> None:
        """Add a reading that was polled at the time `at`.

        Unless the driver had just published it, it is half a period old on average, and describes
        the period before that.
        """
        end = at if just_published else at - max(self.period - self._interval / 2, 0)
        if self._polls:
            start = max(end - 2 * self._interval, self._polls[-1].end)
        else:
            start = end - self._interval
        if end > start:
            self._polls = _extended(self._polls, [Span(start, end, pct)])

    def add_unpolled(self, at: float) -> None:
        """Count as idle whatever a working history lacks, from the last poll up to one at `at`."""
        start = self._polls[-1].end if self._polls else at
        end = at - self.period
        if start < end and at - start < _MIN_KEPT_S:
            self._polls = (*self._polls[1 - _MAX_SPANS :], Span(start, end, 0))

    def add_span(self, span: Span) -> None:
        """Add a reading whose times are exact. It must follow the one before."""
        self._polls = (*self._polls[1 - _MAX_SPANS :], span)

    @property
    def known_until(self) -> float:
        """The end of the newest reading, or 0 without one."""
        history = self._history
        polls = self._polls
        return max(history[-1].end if history else 0.0, polls[-1].end if polls else 0.0)

    def measured(self, start: float, end: float) -> list[Span]:
        """The readings between two times, cut to fit. Times with no reading are left out."""
        polls = _within(self._polls, start, end)
        spans = []
        reached = start
        for span in _within(self._history, start, end):
            if span.start > reached:
                spans += _within(polls, reached, span.start)
            spans.append(span)
            reached = span.end
        if end > reached:
            spans += _within(polls, reached, end)
        return spans

    def unreported(self, start: float, end: float, since: float) -> Span | None:
        """A guess for the end of a stretch that the driver has not reported yet.

        `since` is the start of the run: readings from before it say nothing of training.
        """
        known = self.known_until
        if not since < known < end or end - known > max(_STALE_S, 2 * self._interval):
            return None
        basis_from = max(since, min(start, known) - 2 * self.period, known - _MAX_GUESS_BASIS_S)
        recent = self.measured(basis_from, known)
        return Span(max(known, start), end, _guess_next(recent)) if recent else None


def mean(spans: Iterable[Span]) -> float | None:
    """The mean over time; None without a reading."""
    seconds = weighted = 0.0
    for start, end, pct in spans:
        seconds += end - start
        weighted += (end - start) * pct
    return weighted / seconds if seconds > 0 else None


def _guess_next(recent: Sequence[Span]) -> float:
    """The likeliest next reading of a load that is level, has changed once, or comes in bursts."""
    values = [span.pct for span in recent]
    low = min(values)
    high = max(values)
    if high - low <= _BURST_PCT:
        return statistics.fmean(values[-3:])
    # Count crossings between the low and the high third, so that a burst's edge is one jump.
    is_high = [v > (low + high) / 2 for v in values if abs(2 * v - low - high) > (high - low) / 3]
    jumps = sum(a != b for a, b in itertools.pairwise(is_high))
    if jumps <= 1:
        return values[-1]
    # The next reading could be either extreme, so stay within reach of both.
    return min(max(mean(recent) or 0, high - _BURST_PCT), low + _BURST_PCT)


def _extended(spans: tuple[Span, ...], additions: Iterable[Span]) -> tuple[Span, ...]:
    """`spans` with the additions, less the oldest beyond the limit."""
    tail = list(spans[-2:])
    for new in additions:
        if len(tail) > 1:
            tail[-1:] = _split_at_edge(tail[-2], tail[-1], new)
        tail.append(new)
    return (spans[:-2] + tuple(tail))[-_MAX_SPANS:]


def _split_at_edge(before: Span, span: Span, after: Span) -> list[Span]:
    """A reading between a low and a high one holds the edge of a burst: split it at that edge."""
    adjacent = before.end == span.start and span.end == after.start
    if not adjacent or abs(before.pct - after.pct) <= _BURST_PCT:
        return [span]
    share_before = (span.pct - after.pct) / (before.pct - after.pct)
    if not 0 < share_before < 1:
        return [span]
    edge = span.start + (span.end - span.start) * share_before
    return [Span(span.start, edge, before.pct), Span(edge, span.end, after.pct)]


def _within(spans: Sequence[Span], start: float, end: float) -> list[Span]:
    found = []
    for span in reversed(spans):
        if span.end <= start:
            break
        if span.start < end:
            found.append(Span(max(span.start, start), min(span.end, end), span.pct))
    return found[::-1]
