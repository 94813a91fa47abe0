"""Adds up the steady time of runs that are alike, and each too short to judge by itself."""

from msgspec.structs import replace

from ..records.pooled import Pooled
from .idle_time import IdleTimeModel
from .run import Run
from .totals import Totals

# Runs whose steps differ by more than this have another speed, and perhaps another cause for it.
_MAX_STEP_RATIO = 1.5
_MAX_INPUT_SHARE_GAP = 0.2


class Pool:
    """The sum of the latest runs that are alike.

    One run that is unlike the others may have had a hiccup. After two, the pool starts again.
    """

    def __init__(self) -> None:
        self._totals = Totals()
        self._runs = 0
        self._set_up: object = None
        self._last_was_unlike = False

    def add(self, run: Run) -> Pooled | None:
        """Adds a run that has ended. Returns the sum, if that run is to be judged by it."""
        steady = run.steady
        if run.start.world_size > 1 or not steady.steps or steady.seconds <= 0:
            return None
        same_set_up = _set_up(run) == self._set_up
        is_alike = same_set_up and _are_alike(steady, self._totals)
        if same_set_up and not is_alike and not self._last_was_unlike:
            self._last_was_unlike = True
            return None
        if not is_alike:
            self._totals = Totals()
            self._runs = 0
            self._set_up = _set_up(run)
        self._last_was_unlike = False
        self._totals.add(steady.as_window())
        self._runs += 1
        if self._runs == 1 or IdleTimeModel(run).judged:
            return None
        return Pooled(self._runs, self._totals.as_window())


def _set_up(run: Run) -> object:
    """What has to be the same. Folds differ in their number of batches."""
    devices = run.placement.devices if run.placement else None
    return devices, run.settings, replace(run.pipeline("train"), batches=None)


def _are_alike(one: Totals, other: Totals) -> bool:
    quicker, slower = sorted(totals.seconds / totals.steps for totals in (one, other))
    gap = one.host_s("input") / one.seconds - other.host_s("input") / other.seconds
    return slower <= _MAX_STEP_RATIO * quicker and abs(gap) <= _MAX_INPUT_SHARE_GAP
