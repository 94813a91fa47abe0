"""Measures spans of time on the device's clock, without ever waiting for the device.

An event is recorded in the device's stream at each end of a span. The span stays pending until
the device has reached both, and is read some time after that.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from ..engines.base import DeviceStream

_Label = TypeVar("_Label")

_RESOLVE_ABOVE = 16
_MAX_PENDING = 8192


class Timestamp(NamedTuple):
    """A moment on the host's clock, with the event that was recorded in `stream` then."""

    at: float
    event: Any  # None where the device has no events
    stream: DeviceStream

    @classmethod
    def record(cls, stream: DeviceStream, at: float) -> "Timestamp":
        """Records an event in `stream`. `at` is the host's time now."""
        return cls(at, stream.record_event(), stream)


class PendingSpans(Generic[_Label]):
    """Spans that wait for the device, oldest first.

    Each ends in one call of `on_measured(label, seconds)`. A span that lacks an event is measured
    on the host's clock.
    """

    def __init__(self, on_measured: Callable[[_Label, float], None]) -> None:
        self._on_measured = on_measured
        self._spans: deque[tuple[Timestamp, Timestamp, _Label]] = deque(maxlen=_MAX_PENDING)

    def __bool__(self) -> bool:
        return bool(self._spans)

    def add(self, start: Timestamp, end: Timestamp, label: _Label) -> None:
        self._spans.append((start, end, label))

    def move_end(self, old: Timestamp, new: Timestamp) -> None:
        """If the latest span is still pending and ends at `old`, ends it at `new` instead."""
        if self._spans and self._spans[-1][1] is old:
            start, _, label = self._spans[-1]
            self._spans[-1] = (start, new, label)

    def resolve(self) -> None:
        """Measures the spans that the device has finished."""
        while self._spans:
            start, end, label = self._spans[0]
            seconds: float | None = end.at - start.at
            if start.event is not None and end.event is not None:
                seconds = end.stream.elapsed_s(start.event, end.event)
            if seconds is None:
                return
            self._spans.popleft()
            self._on_measured(label, seconds)

    def resolve_if_many(self) -> None:
        """Like `resolve`, but in batches, for code that runs in every step."""
        if len(self._spans) > _RESOLVE_ABOVE:
            self.resolve()

    def clear(self) -> None:
        """Drops the spans and their events. A forked loader worker that freed one would abort."""
        self._spans.clear()
