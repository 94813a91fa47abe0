"""The entry for a run that one call has made again and again."""

from .base import Entry
from .placement import RamPoint
from .timing import Window


class Pooled(Entry, frozen=True, tag="pooled"):
    """The evidence of this run together with that of the same call's earlier ones."""

    runs: int = 0  # in `sum`
    sum: Window | None = None  # the steady time of those like it, if it is too short by itself
    ram: tuple[RamPoint, ...] = ()  # at the end of the last few, with their steps counted on
