"""Describes the loop's sources of batches."""

import math
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from ..engines.base import Engine
from ..records.base import Mode
from ..records.setup import Pipeline


def read_pipeline(
    engine: Engine, mode: Mode, source: Callable[[], object], known: Mapping[str, float | None]
) -> Pipeline:
    """What the engine can tell of the loader that `source` gives, with `known` for the rest."""
    pipeline = engine.pipeline(mode, source())
    missing = {
        name: int(value)
        for name, value in known.items()
        if value and value < math.inf and getattr(pipeline, name) is None
    }
    return replace(pipeline, **missing)
