"""The `tf.function`s behind a Keras step."""

from typing import Any

from ...records.base import Mode
from .. import keras_model


def is_function(value: object) -> bool:
    return hasattr(type(value), "experimental_get_tracing_count")


def step_functions(model: Any, mode: Mode) -> list[Any]:
    """The outermost ones, traced or not. There are none when the whole step runs eagerly."""
    return [function for function, _ in keras_model.step_functions(model, mode, is_function)]
