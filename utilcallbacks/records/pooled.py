"""The entry for a run that is too short to judge without the runs before it."""

from .base import Entry
from .timing import Window


class Pooled(Entry, frozen=True, tag="pooled"):
    """The steady time of this run and of earlier ones like it, which the same call made."""

    runs: int
    sum: Window
