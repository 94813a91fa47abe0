"""The peak of GPU memory over some windows, and how well it is known."""

import math
from dataclasses import dataclass

from ..records.timing import Window
from .totals import highest


@dataclass
class Peak:
    """The bounds on a peak. Where they meet, it is exact."""

    measured_bytes: int | None = None
    ceiling_bytes: float = 0
    fit_bytes: int | None = None  # the highest that the fit was known to have reached by then

    def add(self, window: Window) -> None:
        """Take in a whole window."""
        if bounds := window.peak_bounds:
            self.fit_bytes = bounds.fit_bytes
            self._widen(window.peak_bytes, bounds.ceiling_bytes)
        else:
            counter = window.allocator.peak_bytes if window.allocator else None
            self._widen(window.peak_bytes, counter or window.peak_bytes)

    def add_steady(self, window: Window) -> None:
        """Take in a window, less its first steps and those that compiled or tuned."""
        if bounds := window.peak_bounds:
            self._widen(bounds.steady_bytes, bounds.steady_ceiling_bytes)
        elif not window.warm_up:
            self.add(window)

    @property
    def bytes(self) -> int | None:
        """The exact peak. Where that cannot be known, the fit's peak so far, which is no lower."""
        if self.measured_bytes is None or self.measured_bytes >= self.ceiling_bytes:
            return self.measured_bytes
        return highest(self.measured_bytes, self.fit_bytes)

    @property
    def is_lower_bound(self) -> bool:
        """Whether the true peak may be above `bytes`, as when the counter rose before the fit."""
        return self.bytes is not None and self.bytes < self.ceiling_bytes

    def _widen(self, measured: int | None, ceiling: int | None) -> None:
        if measured is not None:
            self.measured_bytes = highest(self.measured_bytes, measured)
            self.ceiling_bytes = max(self.ceiling_bytes, math.inf if ceiling is None else ceiling)
