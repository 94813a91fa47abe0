"""Keras tells a callback nothing of its siblings or its data, so they are read from `fit`."""

import sys
from types import FrameType
from typing import Any, NamedTuple

from ..probes.keras_model import keras_2, private

_MOST_FRAMES = 16


class FitCall(NamedTuple):
    """What was found. A part is None when a loop of the user's calls the hooks."""

    frame: FrameType | None
    callback_list: Any
    train_data: Any = None
    validation_data: Any = None
    epoch_iterator: Any = None


def find_fit(callback: object, model: object) -> FitCall:
    """Call from one of `callback`'s hooks."""
    frame, callback_list = sys._getframe().f_back, None
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        name = frame.f_code.co_name
        names = frame.f_locals if name in ("on_train_begin", "fit") else {}
        siblings = getattr(names.get("self"), "callbacks", None)
        if name == "fit" and names.get("self") is model and "validation_freq" in names:
            data, iterator = [names.get("x"), names.get("val_x")], names.get("epoch_iterator")
            if "data_handler" in names:
                data = [keras_2.Queued.of(source, names) for source in data]
                iterator = keras_2.epoch_iterator(names["data_handler"])
            return FitCall(frame, callback_list, data[0], data[1], iterator)
        if isinstance(siblings, list) and any(sibling is callback for sibling in siblings):
            callback_list = names["self"]
        frame = frame.f_back
    return FitCall(None, callback_list)


def validation_iterator(model: object) -> Any:
    """The one that `fit` keeps for its validation passes."""
    iterator, handler = private.validation_input(model)
    return keras_2.epoch_iterator(handler) if iterator is None else iterator
