"""Detects that TensorFlow traced a step again, or that XLA compiled it for a new shape."""

from typing import Any

import tensorflow as tf

from ...records.base import Mode
from ...records.events import Task
from ...records.setup import Compile
from ...runtime import clock
from ...runtime.weak import WeakKeys
from .. import keras_model
from ..shapes import describe_shape_change
from . import private
from .functions import is_function, step_functions

Shapes = tuple[tuple[int | None, ...], ...]

# XLA needs longer even for the smallest model, so a step with less delay compiled nothing.
_MIN_COMPILE_SECONDS = 0.02
# XLA's programs last as long as their function, so later runs must know earlier runs' shapes.
_COMPILED_SHAPES: WeakKeys[set[Shapes]] = WeakKeys()


class Compiles:
    """Watches the training and validation functions of one run."""

    def __init__(self, model: Any, task: Task) -> None:
        self._model = model
        self._task = task
        # Keras's eager step may call the user's own tf.functions, each traced by itself.
        eager_layers = keras_model.layers(model) if model.run_eagerly else ()
        self._layer_functions = [layer.call for _, layer in eager_layers if is_function(layer.call)]
        # `predict` calls the compiled function from one that is not.
        self._step_uses_xla = getattr(model, "jit_compile", None) is True and not model.run_eagerly
        self._functions: dict[Mode, list[Any]] = {}
        known = (
            step_functions(model, task, "train")
            + step_functions(model, task, "validation")
            + self._layer_functions
        )
        self._trace_counts = {id(f): f.experimental_get_tracing_count() for f in known}
        self._shapes: dict[Mode, Shapes] = {}
        self._usual_gap: dict[Mode, float] = {}  # the shortest gap between calls with no new shape
        self._last_call_at = clock.now()

    def follow(self, mode: Mode, function: Any) -> None:
        """Watch a function that a hand-written step is about to call."""
        self._step_uses_xla = False  # the model's setting says nothing of such a function
        functions = self._functions.setdefault(mode, [])
        if not any(known is function for known in functions):
            functions.append(function)
            self._trace_counts[id(function)] = function.experimental_get_tracing_count()

    def since_last(self, mode: Mode, batch: Any) -> Compile | None:
        """Return the retrace or the XLA compile that has happened since the last call."""
        now = clock.now()
        gap = now - self._last_call_at
        self._last_call_at = now
        if mode not in self._functions:
            self._functions[mode] = (
                step_functions(self._model, self._task, mode) + self._layer_functions
            )
        traced = None
        xla = None
        for function in self._functions[mode]:
            count = function.experimental_get_tracing_count()
            if count > self._trace_counts.get(id(function), 0):
                self._trace_counts[id(function)] = count
                traced = Compile("retrace", detail=_last_change(function))
            if count and (self._step_uses_xla or private.uses_xla(function)):
                xla = function
        if xla is None or not isinstance(batch, tf.experimental.Optional | list):
            return traced
        if not traced and gap < self._usual_gap.get(mode, 0) + _MIN_COMPILE_SECONDS:
            return None  # reading the shapes takes an op, which a healthy step is spared
        shapes = _batch_shapes(batch)
        before = self._shapes.get(mode)
        if shapes is None:
            return traced
        self._shapes[mode] = shapes
        seen = _COMPILED_SHAPES.setdefault(xla, set())
        if shapes in seen:
            self._usual_gap[mode] = min(gap, self._usual_gap.get(mode, gap))
            return traced
        seen.add(shapes)
        return traced or (
            Compile("xla", detail=describe_shape_change(before, shapes)) if before else None
        )


def _last_change(function: Any) -> str | None:
    """Describe how the input shapes of a function's last two traces differ."""
    last = [_shapes(trace.structured_input_signature) for trace in private.traces(function)[-2:]]
    return describe_shape_change(*last) if len(last) == 2 else None


def _batch_shapes(batch: Any) -> Shapes | None:
    if isinstance(batch, list):  # as `predict` passes its batches
        return _shapes(batch)
    with tf.device("CPU"):  # elsewhere, taking the value out would upload it once more
        return _shapes(batch.get_value()) if batch.has_value() else None


def _shapes(structure: Any) -> Shapes:
    shapes = (getattr(leaf, "shape", None) for leaf in tf.nest.flatten(structure))
    return tuple(tuple(s) for s in shapes if isinstance(s, tf.TensorShape | tuple) and s and len(s))
