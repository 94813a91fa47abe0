"""Finds the compiled functions behind a Keras model's steps."""

import contextlib
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from ...records.base import Mode
from ...records.events import Task
from ...runtime.attributes import has, own_attributes
from ...runtime.patches import Wrapper

_NAMES = {"fit": "train_function", "evaluate": "test_function", "predict": "predict_function"}


def function_name(task: Task, mode: Mode) -> str:
    """The model's attribute that runs a step of this mode."""
    return _NAMES[task if mode == "train" else "evaluate"]


def has_step_function(model: Any) -> bool:
    """Whether Keras has made one. A loop with a step of its own needs none."""
    return any(getattr(model, name, None) is not None for name in _NAMES.values())


def steps_per_execution(model: Any) -> int:
    """How many steps one call of the step function makes, at most."""
    return int(model.steps_per_execution or 1) if has(model, "steps_per_execution") else 1


def step_functions(
    model: Any, task: Task, mode: Mode, is_compiled: Callable[[object], bool]
) -> list[tuple[Any, CellType | None]]:
    """Return the compiled functions in the step function's closures, each with its cell.

    The cell is None for a function that was not found in a closure.
    """
    found = []
    seen = set()
    step = getattr(model, function_name(task, mode), None)
    todo: list[tuple[Any, CellType | None]] = [(step, None)]
    while todo:
        value, cell = todo.pop()
        if (key := id(value if cell is None else cell)) in seen:
            continue
        seen.add(key)
        if isinstance(value, Wrapper):  # it would answer for the function inside it
            todo.append((value.__wrapped__, None))
        elif is_compiled(value):
            found.append((value, cell))
        elif isinstance(value, FunctionType):
            for inner in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # the cell is empty
                    todo.append((inner.cell_contents, inner))
        elif callable(value) and "__wrapped__" in own_attributes(value):
            todo.append((value.__wrapped__, None))
    return found
