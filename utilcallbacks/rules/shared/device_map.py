"""The words for the layers that Accelerate's device map left on the CPU or on disk."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...records.placement import Stray
from ...records.units import listed, size

MAX_NAMED_ROWS = 6


@dataclass
class _Row:
    """A layer, or numbered layers that follow each other."""

    stem: str  # the name up to its number
    first: int  # -1 if it has no number
    last: int
    bytes: int

    @property
    def name(self) -> str:
        if self.first < 0:
            return self.stem
        return f"{self.stem}{self.first}" + (f"-{self.last}" if self.last > self.first else "")


def what_it_left(strays: Sequence[Stray]) -> str:
    """A sentence such as "device_map left 2.0 GiB of weights on disk (layers.4-31)."."""
    places = []
    for place, on_disk in (("on the CPU", False), ("on disk", True)):
        if there := [stray for stray in strays if stray.on_disk == on_disk]:
            amount = size(sum(stray.bytes for stray in there))
            places.append(f"{amount} of weights {place} ({_names(there)})")
    return f"device_map left {listed(places)}."


def _names(strays: Sequence[Stray]) -> str:
    """Name the largest layers, each with its size if there are several."""
    rows: list[_Row] = []
    for row in sorted(map(_row_of, strays), key=lambda row: (row.stem, row.first)):
        if rows and (rows[-1].stem, rows[-1].last + 1) == (row.stem, row.first):
            rows[-1].last = row.last
            rows[-1].bytes += row.bytes
        else:
            rows.append(row)
    if len(rows) == 1:
        return rows[0].name
    largest = sorted(rows, key=lambda row: -row.bytes)[:MAX_NAMED_ROWS]
    names = ", ".join(f"{row.name}: {size(row.bytes)}" for row in largest)
    return f"{names} and {len(rows) - len(largest)} more" if len(rows) > len(largest) else names


def _row_of(stray: Stray) -> _Row:
    outer, dot, last = stray.layer.rpartition(".")
    if last.isdecimal():
        return _Row(outer + dot, int(last), int(last), stray.bytes)
    return _Row(stray.layer, -1, -1, stray.bytes)
