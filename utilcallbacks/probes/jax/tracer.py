"""Where a JAX step calls back to the host."""

from collections.abc import Callable
from typing import Any

from ...records.placement import Placement
from ..engine import Tracer
from ..sites import Sources


class StepTracer(Tracer):
    def __init__(self, model: Any, sources: Sources, placement: Callable[[], Placement | None]):
        super().__init__()
