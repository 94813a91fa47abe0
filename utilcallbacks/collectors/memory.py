"""Follows the framework's allocator without resetting its peak counter."""

import threading
from collections.abc import Callable

from msgspec.structs import replace

from ..analysis.totals import highest
from ..records.placement import Allocator


class MemoryWatch:
    """Sampled from the training thread and from the watcher's."""

    def __init__(self, read: Callable[[], Allocator | None]) -> None:
        self.latest: Allocator | None = None
        self._read = read
        self.peak: int | None = None
        self._reserved: int | None = None
        self._after_steps: list[tuple[int, int]] = []
        self._lock = threading.RLock()

    def sample(self) -> Allocator | None:
        with self._lock:
            before = self.latest
            now = self._read()
            if now is None:
                return None
            # A counter that moved, up or by the user's reset, holds a peak since the last look.
            moved = before is not None and now.peak_bytes != before.peak_bytes
            self.peak = highest(self.peak, now.in_use_bytes, now.peak_bytes if moved else None)
            if now.reserved_bytes is not None:  # what was in use was reserved, sampled or not
                self._reserved = highest(self._reserved, now.reserved_bytes, self.peak)
            self.latest = now
            return now

    def after_step(self, step: int) -> None:
        """Readings at the same point of each step can be compared, and show growth."""
        if now := self.sample():
            self._after_steps.append((step, now.in_use_bytes))

    def take(self) -> tuple[Allocator | None, int | None, tuple[tuple[int, int], ...]]:
        """Since the last call: the allocator with its most reserved, the peak, and the steps."""
        with self._lock:
            now = self.sample()
            allocator = replace(now, reserved_bytes=self._reserved) if now else None
            taken = allocator, self.peak, tuple(self._after_steps)
            self.peak = None
            self._reserved = None
            self._after_steps = []
            return taken
