"""Adds up the evidence of the short runs that one call makes in a loop."""

from collections import deque

from msgspec.structs import replace

from ..records.placement import RamPoint
from ..records.pooled import Pooled
from .idle_time import IdleTimeModel
from .run import Run
from .totals import Totals

# Runs whose steps differ by more than this have another speed, and perhaps another cause for it.
_MAX_STEP_RATIO = 1.5
_MAX_INPUT_SHARE_GAP = 0.2
# A framework keeps a few MiB of each model that it has run, which many runs would add up.
_RAM_RUNS = 4


class Pool:
    """The RAM after the last few runs, and the steady time of the latest runs that are alike.

    One run that is unlike the others may have had a hiccup. After two, the sum starts again.
    """

    def __init__(self) -> None:
        self._totals = Totals()
        self._runs = 0
        self._set_up: object = None
        self._last_was_unlike = False
        self._ram: deque[RamPoint] = deque(maxlen=_RAM_RUNS)
        self._steps = 0

    def add(self, run: Run) -> Pooled | None:
        """Adds a run that has ended. Returns what the earlier ones add to its own evidence."""
        if run.start.world_size > 1:
            return None
        if last := run.ram.last:
            self._steps += last.step
            self._ram.append(replace(last, step=self._steps))
        ram = tuple(self._ram)
        if self._add_time(run) and self._runs > 1 and not IdleTimeModel(run).judged:
            return Pooled(self._runs, self._totals.as_window(), ram)
        return Pooled(ram=ram) if len(ram) > 1 else None

    def _add_time(self, run: Run) -> bool:
        """Returns whether the run is now in the sum."""
        steady = run.steady
        if not steady.steps or steady.seconds <= 0:
            return False
        same_set_up = _set_up(run) == self._set_up
        is_alike = same_set_up and _are_alike(steady, self._totals)
        if same_set_up and not is_alike and not self._last_was_unlike:
            self._last_was_unlike = True
            return False
        if not is_alike:
            self._totals = Totals()
            self._runs = 0
            self._set_up = _set_up(run)
        self._last_was_unlike = False
        self._totals.add(steady.as_window())
        self._runs += 1
        return True


def _set_up(run: Run) -> object:
    """What has to be the same. Folds differ in their number of batches."""
    devices = run.placement.devices if run.placement else None
    return devices, run.settings, replace(run.pipeline("train"), batches=None)


def _are_alike(one: Totals, other: Totals) -> bool:
    quicker, slower = sorted(totals.seconds / totals.steps for totals in (one, other))
    gap = one.host_s("input") / one.seconds - other.host_s("input") / other.seconds
    return slower <= _MAX_STEP_RATIO * quicker and abs(gap) <= _MAX_INPUT_SHARE_GAP
