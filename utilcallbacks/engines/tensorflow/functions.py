"""Finds the `tf.function`s behind a Keras step."""

from typing import Any

from ...records.base import Mode
from ...records.events import Task
from .. import keras_model


def is_function(value: object) -> bool:
    """Whether `value` is a `tf.function`."""
    return hasattr(type(value), "experimental_get_tracing_count")


def step_functions(model: Any, task: Task, mode: Mode) -> list[Any]:
    """Return the step's outermost `tf.function`s, traced or not. An eager step has none."""
    return [function for function, _ in keras_model.step_functions(model, task, mode, is_function)]
