"""Reads where the model's tensors are, as often as that is cheap."""

from ..engines.base import Engine
from ..records.placement import Placement
from ..runtime import clock

_CHEAP_S = 0.003
_MAX_SHARE = 0.002  # of the run's time, for a model with so many tensors that a reading shows


class PlacementCollector:
    """Asks the engine for the placement, and spaces out readings that take long."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._due_at = 0.0

    def read(self, urgent: bool) -> Placement | None:
        """Returns None if there are no weights yet, or if no reading is `urgent` or due."""
        started = clock.now()
        if started < self._due_at and not urgent:
            return None
        placement = self._engine.placement()
        seconds = clock.now() - started
        self._due_at = started + seconds / _MAX_SHARE if seconds > _CHEAP_S else 0
        return placement
