"""Follows the framework's allocator, without resetting its peak counter."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from ..analysis.totals import highest
from ..records.placement import Allocator
from ..runtime import clock

_MAX_PUBLISHED = 4096


class MemoryUse(NamedTuple):
    """The part of a `Window` that comes from the allocator."""

    allocator: Allocator | None = None  # the latest reading, with the most that was reserved
    peak_bytes: int | None = None


class MemoryCollector:
    """Finds the peak of each window from readings of the allocator.

    The training thread owns it. Any other thread only calls `publish`.
    """

    def __init__(self, read: Callable[[], Allocator | None]) -> None:
        self.latest: Allocator | None = None
        self.peak_bytes: int | None = None
        self._read = read
        self._reserved_bytes: int | None = None
        self._published: deque[tuple[float, Allocator]] = deque(maxlen=_MAX_PUBLISHED)
        self._read_at = 0.0

    def publish(self) -> None:
        """Takes a reading, and leaves it for the training thread to fold."""
        began = clock.now()
        if reading := self._read():
            self._published.append((began, reading))

    def fold(self) -> None:
        """Brings `latest` and `peak_bytes` up to date with the published readings."""
        while self._published:
            began, reading = self._published.popleft()
            if began >= self._read_at:  # or our own reading has overtaken it
                self._add(reading)

    def read(self) -> Allocator | None:
        """Takes a reading now."""
        self.fold()
        if reading := self._read():
            self._read_at = clock.now()
            self._add(reading)
        return reading

    def take(self) -> MemoryUse | None:
        """Returns the use since the last call."""
        reading = self.read()
        allocator = replace(reading, reserved_bytes=self._reserved_bytes) if reading else None
        use = MemoryUse(allocator, self.peak_bytes)
        self.peak_bytes = None
        self._reserved_bytes = None
        return use

    def _add(self, reading: Allocator) -> None:
        self.peak_bytes = highest(self.peak_bytes, reading.in_use_bytes)
        # A counter that has moved, up or by the user's reset, holds a peak since the last reading.
        if self.latest is not None and reading.peak_bytes != self.latest.peak_bytes:
            self.peak_bytes = highest(self.peak_bytes, reading.peak_bytes)
        if reading.reserved_bytes is not None:  # what was in use was reserved, read or not
            self._reserved_bytes = highest(
                self._reserved_bytes, reading.reserved_bytes, self.peak_bytes
            )
        self.latest = reading
