"""Works out what a series of readings proves about one device's peak.

A framework keeps one peak counter for each device, and it is the user's. A counter that has risen
gives the exact peak since the last reading. One that stands still says only that the peak was no
higher.
"""

from typing import NamedTuple

from ..records.placement import DeviceMemory


class Bounds(NamedTuple):
    """The least and the most that a peak can have been. The most may be unknown."""

    low: int
    high: int | None


class DevicePeak:
    """The bounds on one device's peak.

    Attributes:
        fit_bytes: the highest level that the fit is known to have reached.
        window: the bounds in the open window.
        steady: the same, without the steps that set things up.
    """

    def __init__(self, counter: int | None) -> None:
        """`counter` is its value before the fit, if that is known before the first reading."""
        self.fit_bytes = 0
        self.window: Bounds | None = None
        self.steady: Bounds | None = None
        self._counter = counter
        self._unsorted: Bounds | None = None  # not yet known to be steady, or to be set-up
        self._is_new = True

    def add(self, reading: DeviceMemory, after_reset: bool) -> None:
        """Takes in the next reading."""
        bounds = self._since_last(reading, after_reset)
        self._counter = reading.peak_bytes
        self._widen(bounds)
        if self._is_new:  # it may cover the first step
            self._is_new = False
            self.count_as_set_up()

    def note_level(self, in_use_bytes: int) -> None:
        """Takes in a level that was reached between two readings."""
        self._widen(Bounds(in_use_bytes, in_use_bytes))

    def count_as_steady(self) -> None:
        """The time since either of these two was last called had only ordinary steps."""
        self.steady = _joined(self.steady, self._unsorted)
        self._unsorted = None

    def count_as_set_up(self) -> None:
        self._unsorted = None

    def trust_readings(self) -> None:
        """Takes the open window's highest reading for its peak so far."""
        self.window, self.steady, self._unsorted = (
            bounds and Bounds(bounds.low, bounds.low)
            for bounds in (self.window, self.steady, self._unsorted)
        )

    def start_window(self) -> None:
        self.window = None
        self.steady = None

    def _since_last(self, reading: DeviceMemory, after_reset: bool) -> Bounds:
        in_use = reading.in_use_bytes
        counter = reading.peak_bytes
        if counter is None:
            return Bounds(in_use, None)
        if self._counter is not None and counter > self._counter:
            return Bounds(counter, counter)
        if self._counter is None or after_reset:  # no time has passed that a step could be in
            return Bounds(in_use, in_use)
        if counter == self._counter:
            return Bounds(in_use, max(counter, in_use))
        return Bounds(counter, None)  # a reset that was not seen has wiped out what came before it

    def _widen(self, bounds: Bounds) -> None:
        self.fit_bytes = max(self.fit_bytes, bounds.low)
        self.window = _joined(self.window, bounds)
        self._unsorted = _joined(self._unsorted, bounds)


def _joined(first: Bounds | None, second: Bounds | None) -> Bounds | None:
    """The bounds on the peak over two stretches of time."""
    if first is None or second is None:
        return first or second
    high = None if first.high is None or second.high is None else max(first.high, second.high)
    return Bounds(max(first.low, second.low), high)
