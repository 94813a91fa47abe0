"""Follows the framework's allocator, without resetting its peak counter."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from ..analysis.totals import highest
from ..records.base import Mode
from ..records.placement import Allocator, DeviceMemory, PeakBounds
from .device_peak import Bounds, DevicePeak

_MAX_PUBLISHED = 4096


class MemoryUse(NamedTuple):
    """The part of a `Window` that comes from the allocator."""

    allocator: Allocator | None = None  # the latest reading, with the most that was reserved
    peak_bytes: int | None = None
    peak_bounds: PeakBounds | None = None

    @property
    def charted_bytes(self) -> int | None:
        """The exact peak, or else the fit's so far, as in an epoch's metrics."""
        bounds = self.peak_bounds
        is_exact = bounds is None or bounds.ceiling_bytes == self.peak_bytes
        return bounds.fit_bytes if bounds and not is_exact else self.peak_bytes


class MemoryCollector:
    """Finds the peak of each window from readings of the allocator.

    The training thread makes and owns it. Others call only `publish` and the two around a reset.

    Args:
        has_stepped: says whether a step has begun in the open window.
    """

    def __init__(
        self, read: Callable[[], Allocator | None], has_stepped: Callable[[], bool] = lambda: True
    ) -> None:
        self.latest: Allocator | None = None
        self._read = read
        self._has_stepped = has_stepped
        self._thread = threading.get_ident()
        self._devices: dict[str, DevicePeak] = {}
        self._counters_before_fit: Mapping[str, int] = {}
        self._reserved_bytes: int | None = None
        self._published: deque[tuple[int, Allocator, bool]] = deque(maxlen=_MAX_PUBLISHED)
        self._numbers = itertools.count()  # of readings, in the order in which they began
        self._folded = -1
        self._is_resetting = False
        self._modes_begun: set[Mode] = set()

    @property
    def steady_bytes(self) -> int | None:
        """The highest use that the open window is known to have had outside set-up steps."""
        steady = _total(device.steady for device in self._devices.values())
        return steady.low if steady else None

    def start_from(self, read_counters: Callable[[], Mapping[str, int]]) -> None:
        """Notes the peak counters of devices that the weights may reach only in the first step."""
        self._counters_before_fit = read_counters()

    def publish(self) -> None:
        """Takes a reading, and leaves it for the training thread to fold."""
        number = next(self._numbers)
        was_resetting = self._is_resetting
        if reading := self._read():
            self._published.append((number, reading, was_resetting or self._is_resetting))

    def fold(self) -> None:
        """Takes in the published readings."""
        while self._published:
            number, reading, after_reset = self._published.popleft()
            if number > self._folded:  # or a later one has overtaken it
                self._folded = number
                self._add(reading, after_reset)

    def read(self) -> Allocator | None:
        """Takes a reading between two steps."""
        self._catch_up()
        if self._modes_begun:
            for device in self._devices.values():
                device.count_as_steady()
        return self.latest

    def after_step(self, mode: Mode, compiled: bool) -> None:
        """Keeps a first step, and one that compiled or tuned, out of the steady peak."""
        if compiled or mode not in self._modes_begun:
            self._modes_begun.add(mode)
            self._catch_up()
            for device in self._devices.values():
                device.count_as_set_up()

    def note_level(self, label: str, in_use_bytes: int) -> None:
        """Takes in a level that a traced step has reached on one device."""
        if device := self._devices.get(label):
            device.note_level(in_use_bytes)

    def before_reset(self) -> None:
        """Saves what the peak counters hold, as the user is about to reset one."""
        self.publish()
        if threading.get_ident() == self._thread:
            self.fold()
            if not self._has_stepped():  # the user's count for this epoch starts here, as ours does
                for device in self._devices.values():
                    device.trust_readings()
        self._is_resetting = True

    def after_reset(self) -> None:
        """Reads the counters again, so that their fall is not taken for a reset that was missed."""
        self.publish()
        self._is_resetting = False

    def take(self) -> MemoryUse | None:
        """Returns the use since the last call."""
        reading = self.read()
        devices = self._devices.values()
        window = _total(device.window for device in devices)
        if reading is None or window is None:
            return MemoryUse()
        steady = _total(device.steady for device in devices)
        bounds = PeakBounds(
            fit_bytes=sum(device.fit_bytes for device in devices),
            ceiling_bytes=window.high,
            steady_bytes=steady.low if steady else None,
            steady_ceiling_bytes=steady.high if steady else None,
        )
        reserved = self._reserved_bytes
        if reserved is not None:  # what was in use was reserved, read or not
            reserved = max(reserved, window.low)
        for device in devices:
            device.start_window()
        self._reserved_bytes = None
        return MemoryUse(replace(reading, reserved_bytes=reserved, devices=()), window.low, bounds)

    def _catch_up(self) -> None:
        self.publish()
        self.fold()

    def _add(self, reading: Allocator, after_reset: bool) -> None:
        for memory in _by_device(reading):
            if memory.label not in self._devices:
                counter = self._counters_before_fit.get(memory.label)
                self._devices[memory.label] = DevicePeak(counter)
            self._devices[memory.label].add(memory, after_reset)
        self._reserved_bytes = highest(self._reserved_bytes, reading.reserved_bytes)
        self.latest = reading


def _by_device(reading: Allocator) -> tuple[DeviceMemory, ...]:
    return reading.devices or (DeviceMemory("", reading.in_use_bytes, reading.peak_bytes),)


def _total(each: Iterable[Bounds | None]) -> Bounds | None:
    """Adds up the devices' bounds."""
    known = [bounds for bounds in each if bounds]
    if not known:
        return None
    highs = [bounds.high for bounds in known if bounds.high is not None]
    high = sum(highs) if len(highs) == len(known) else None
    return Bounds(sum(bounds.low for bounds in known), high)
