"""Compact stores for what a run has more of the longer it goes on."""

import math
from array import array
from collections.abc import Iterator
from typing import Generic, TypeVar

from ..records.events import Epoch
from ..records.timing import Moment
from .totals import highest

_Item = TypeVar("_Item")


class Thinned(Generic[_Item]):
    """An even selection from a sequence of any length, with its latest item."""

    def __init__(self, max_items: int) -> None:
        self._max_items = max_items
        self._stride = 1
        self._seen = 0
        self._kept: list[_Item] = []
        self._latest: list[_Item] = []

    def add(self, item: _Item) -> None:
        if self._seen % self._stride:
            self._latest = [item]
        else:
            self._kept.append(item)
            self._latest = []
        self._seen += 1
        if len(self._kept) > self._max_items:
            self._latest = [] if len(self._kept) % 2 else [item]
            self._kept = self._kept[::2]
            self._stride *= 2

    def items(self) -> list[_Item]:
        return self._kept + self._latest


class Chart:
    """The points of the run's charts. When there are too many, neighbours are merged."""

    def __init__(self, max_items: int = 2000) -> None:
        self._max_items = max_items
        self._width_s = 0.0
        self._bins: list[tuple[Moment, int]] = []

    def add(self, moment: Moment, count: int = 1) -> None:
        if self._bins and moment.at_s - self._bins[-1][0].at_s < self._width_s:
            self._bins[-1] = _merged(*self._bins[-1], moment, count)
        else:
            self._bins.append((moment, count))
        if len(self._bins) > self._max_items:
            bins = self._bins
            self._bins = []
            times = [moment.at_s for moment, _ in bins]
            half_full_s = 2 * (max(times) - min(times)) / self._max_items
            self._width_s = max(half_full_s, 2 * self._width_s, 1e-3)
            for old in bins:
                self.add(*old)

    def moments(self) -> list[Moment]:
        return [moment for moment, _ in self._bins]


def _merged(old: Moment, had: int, new: Moment, count: int) -> tuple[Moment, int]:
    """Merge two points, of `had` and `count` readings. Utilization is averaged; memory peaks."""
    util = new.util_pct if old.util_pct is None else old.util_pct
    if old.util_pct is not None and new.util_pct is not None:
        util = (old.util_pct * had + new.util_pct * count) / (had + count)
    in_use = highest(old.in_use_mib, new.in_use_mib)
    device = highest(old.device_mib, new.device_mib)
    return Moment(old.at_s, util, in_use, device), had + count


class EpochTable:
    """Every epoch's metrics, at eight bytes each."""

    def __init__(self) -> None:
        self._numbers = array("q")
        self._values = array("d")
        self._lower_bounds = bytearray()
        self._layouts: list[tuple[int, tuple[str, ...]]] = []  # (first row, its keys)

    def add(self, epoch: Epoch) -> None:
        keys = tuple(epoch.metrics)
        if not self._layouts or self._layouts[-1][1] != keys:
            self._layouts.append((len(self._numbers), keys))
        self._numbers.append(epoch.epoch)
        self._lower_bounds.append(epoch.peak_is_lower_bound)
        self._values.append(epoch.end_s)
        self._values.extend(math.nan if v is None else v for v in epoch.metrics.values())

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Epoch]:
        values = iter(self._values)
        layouts = dict(self._layouts)
        keys: tuple[str, ...] = ()
        for row, number in enumerate(self._numbers):
            keys = layouts.get(row, keys)
            end_s = next(values)
            pairs = zip(keys, values, strict=False)
            metrics = {key: None if math.isnan(value) else value for key, value in pairs}
            yield Epoch(number, end_s, metrics, peak_is_lower_bound=bool(self._lower_bounds[row]))
