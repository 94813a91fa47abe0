"""Listens for the tracing and compiling that JAX does on the training thread."""

import threading
from collections import deque
from typing import Any

import jax

from ...records.base import Mode
from ...records.setup import Compile
from ...runtime.patches import Patches
from ..shapes import describe_shape_change
from . import private


class Compiles:
    """Collects JAX's compile events from its creation until `close`."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        # Each has its start, its end, whether XLA compiled in it, and the function's name.
        self._spans: deque[tuple[float, float, bool, str | None]] = deque(maxlen=10_000)
        self._shapes: dict[Mode, list[tuple[int, ...]]] = {}
        self._patches = Patches()
        private.listen(self._on_event, self._patches)

    def _on_event(self, event: str, start: float, end: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/") and threading.get_ident() == self._thread:
            self._spans.append((start, end, "backend_compile" in event, details.get("fun_name")))

    def since_last(self, mode: Mode, batch: object) -> Compile | None:
        """Return what XLA has compiled since the last call, with the time that it took."""
        if not self._spans:
            return None
        spans = sorted(self._spans, key=lambda span: span[:2])
        self._spans.clear()
        compiles = [(end - start, name) for start, end, compiled, name in spans if compiled]
        if not compiles:
            return None
        seconds = 0.0
        covered_until = 0.0
        for start, end, *_ in spans:  # they nest: tracing a function traces those that it calls
            seconds += max(end - max(start, covered_until), 0)
            covered_until = max(covered_until, end)
        shapes = [tuple(getattr(leaf, "shape", ())) for leaf in jax.tree_util.tree_leaves(batch)]
        change = describe_shape_change(self._shapes.get(mode), shapes)
        self._shapes[mode] = shapes
        return Compile("xla", seconds, detail=change or max(compiles, key=lambda c: c[0])[1])

    def close(self) -> None:
        self._patches.undo()
