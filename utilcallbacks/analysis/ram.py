"""The host's RAM over a run, in memory that does not grow with it."""

from ..records.placement import HostRam, RamPoint
from .series import Thinned

_MAX_POINTS = 64


class RamHistory:
    """The readings of RAM, with the first epoch's apart: it is then that caches fill.

    Attributes:
        first_epoch: the readings through the first epoch, less the warm-up's.
        later: the reading at its end, and those since.
        epoch_ends: the reading at the end of each epoch.
        run_ends: that at the end of the last few runs that the same call has made in a loop.
        last: the latest reading.
    """

    def __init__(self) -> None:
        self.peak_bytes: int | None = None
        self.available_bytes: int | None = None
        self.epochs = 0
        self.first_epoch: Thinned[RamPoint] = Thinned(_MAX_POINTS)
        self.later: Thinned[RamPoint] = Thinned(_MAX_POINTS)
        self.epoch_ends: Thinned[RamPoint] = Thinned(_MAX_POINTS)
        self.run_ends: tuple[RamPoint, ...] = ()
        self.last: RamPoint | None = None
        self._latest: RamPoint | None = None

    def add(self, ram: HostRam, warm_up: bool) -> None:
        """Take in a window's readings."""
        self.peak_bytes = max(self.peak_bytes or 0, ram.peak_bytes)
        if ram.available_bytes is not None:
            self.available_bytes = ram.available_bytes
        self.last = ram.points[-1] if ram.points else self.last
        for point in () if warm_up else ram.points:
            (self.later if self.epochs else self.first_epoch).add(point)
            self._latest = point

    def end_epoch(self) -> None:
        """The latest reading was the last of an epoch. One within the warm-up does not count."""
        latest, self._latest = self._latest, None
        if latest:
            if not self.epochs:
                self.later.add(latest)
            self.epoch_ends.add(latest)
            self.epochs += 1
