"""Traces one torch step at a time."""

from collections.abc import Sequence
from typing import Any

from ...engine import Tracer
from ...sites import Sources


class TorchTracer(Tracer):
    def __init__(self, models: Sequence[Any], optimizers: Sequence[Any], sources: Sources) -> None:
        super().__init__()
