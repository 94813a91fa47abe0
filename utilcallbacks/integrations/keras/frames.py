"""Reads a run's callbacks and data from the stack, since Keras tells a callback of neither."""

from collections.abc import Collection, Iterator
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

from ...engines.keras_model import keras_2, private
from ...records.events import Task
from ...runtime.attributes import stored
from ..calls import calls_of, frames_until, package_of

_MAX_FRAMES = 20
_KERAS = frozenset({"keras", "tf_keras"})
_RUNS = frozenset({"fit", "evaluate", "predict", "train_on_batch", "test_on_batch"})
_BEGIN_HOOKS = ("on_train_begin", "on_test_begin", "on_predict_begin")
# Keras's own method has one of these locals, and an override or a wrapper of it has not.
_ITERATORS = frozenset({"epoch_iterator", "data_handler"})
# These let an error pass, unless it is the data's end.
_NEVER_CATCH = _KERAS | {"tensorflow", "jax", "torch", "contextlib", "utilcallbacks"}


class RunCall(NamedTuple):
    """The call of `fit`, `evaluate` or `predict`.

    Most of it is None when a loop of the user's calls the hooks.
    """

    frame: FrameType | None
    callback_list: Any
    data: Any = None
    validation_data: Any = None
    epoch_iterator: Any = None
    step_runner: Any = None  # Keras 2's `evaluate` calls the step function through this


def find_call(task: Task, callback: object, model: object) -> RunCall:
    """Finds the method named `task` that is calling one of `callback`'s hooks now."""
    callback_list = None
    for frame in islice(frames_until(None), _MAX_FRAMES):
        name = frame.f_code.co_name
        names = frame.f_locals if name == task or name in _BEGIN_HOOKS else {}
        siblings = stored(names.get("self"), "callbacks")
        if name == task and names.get("self") is model and not _ITERATORS.isdisjoint(names):
            data = [names.get("x"), names.get("val_x")]
            iterator = names.get("epoch_iterator")
            if "data_handler" in names:
                data = [keras_2.Keras2Source.of(source, names) for source in data]
                iterator = keras_2.epoch_iterator(names["data_handler"])
            return RunCall(
                frame, callback_list, data[0], data[1], iterator, names.get("test_function_runner")
            )
        if isinstance(siblings, list) and any(sibling is callback for sibling in siblings):
            callback_list = names["self"]
    return RunCall(None, callback_list)


def model_of_call(task: Task, callback: object) -> Any:
    """The model of the innermost call of this name that has `callback`, or None."""
    for call in _calls_with(callback, {task}):
        return call.f_locals.get("self")
    return None


def is_within_own_run(callback: object) -> bool:
    """Whether the innermost run that has `callback` is inside another, as a fit's validation is."""
    return len({call.f_code for call in _calls_with(callback, _RUNS)}) > 1


def _calls_with(callback: object, functions: Collection[str]) -> Iterator[FrameType]:
    for call in calls_of(functions, _KERAS):
        siblings = stored(call.f_locals.get("callbacks"), "callbacks") or ()
        if any(one is callback for one in siblings):
            yield call


def runs_within(frame: FrameType | None) -> list[str]:
    """Keras's `fit`, `evaluate` and the like that are under way within `frame`, latest first."""
    return [call.f_code.co_name for call in calls_of(_RUNS, _KERAS, frame)]


def error_ends(fit_frame: FrameType | None) -> bool:
    """Whether an error raised here must leave `fit`, with no code of the user's to catch it."""
    packages = map(package_of, frames_until(fit_frame))
    return fit_frame is not None and _NEVER_CATCH.issuperset(packages)


def validation_iterator(model: object) -> Any:
    """The iterator that `fit` keeps for its validation passes."""
    iterator, handler = private.validation_input(model)
    return keras_2.epoch_iterator(handler) if iterator is None else iterator
