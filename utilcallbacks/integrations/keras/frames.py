"""Reads a fit's callbacks and data from the stack, since Keras tells a callback of neither."""

import sys
from types import FrameType
from typing import Any, NamedTuple

from ...engines.keras_model import keras_2, private
from ...runtime.attributes import stored
from ..calls import calls_of, frames_until, package_of

_MAX_FRAMES = 16
_KERAS = frozenset({"keras", "tf_keras"})
_RUNS = frozenset({"fit", "evaluate", "predict", "train_on_batch", "test_on_batch"})
# These let an error pass, unless it is the data's end.
_NEVER_CATCH = _KERAS | {"tensorflow", "jax", "torch", "contextlib", "utilcallbacks"}


class FitCall(NamedTuple):
    """The call of `Model.fit`. Most of it is None when a loop of the user's calls the hooks."""

    frame: FrameType | None
    callback_list: Any
    train_data: Any = None
    validation_data: Any = None
    epoch_iterator: Any = None


def find_fit(callback: object, model: object) -> FitCall:
    """Finds the `fit` that is calling one of `callback`'s hooks now."""
    frame = sys._getframe().f_back
    callback_list = None
    for _ in range(_MAX_FRAMES):
        if frame is None:
            break
        name = frame.f_code.co_name
        names = frame.f_locals if name in ("on_train_begin", "fit") else {}
        siblings = stored(names.get("self"), "callbacks")
        if name == "fit" and names.get("self") is model and "validation_freq" in names:
            data = [names.get("x"), names.get("val_x")]
            iterator = names.get("epoch_iterator")
            if "data_handler" in names:
                data = [keras_2.Keras2Source.of(source, names) for source in data]
                iterator = keras_2.epoch_iterator(names["data_handler"])
            return FitCall(frame, callback_list, data[0], data[1], iterator)
        if isinstance(siblings, list) and any(sibling is callback for sibling in siblings):
            callback_list = names["self"]
        frame = frame.f_back
    return FitCall(None, callback_list)


def model_being_fit(callback: object) -> Any:
    """The model of the innermost `fit` that has `callback`, or None."""
    for call in calls_of({"fit"}, _KERAS):
        names = call.f_locals
        if any(one is callback for one in stored(names.get("callbacks"), "callbacks") or ()):
            return names.get("self")
    return None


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
