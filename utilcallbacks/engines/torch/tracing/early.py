"""Fallbacks that torch announces before training starts, as in Lightning's sanity check.

It announces each once in a process, so the fit's tracer would never hear of them.
"""

import weakref
from functools import partial
from typing import Any

from ....records.ops import HostWork
from ....runtime.sites import Sources
from .calls import current_caller
from .fallbacks import Fallbacks

_listening: dict[int, Fallbacks] = {}  # by the model's `id`
_heard: weakref.WeakKeyDictionary[Any, list[HostWork]] = weakref.WeakKeyDictionary()


def listen(model: Any) -> None:
    """Until `stop`, which must follow."""
    stop(model)
    _listening[id(model)] = Fallbacks(partial(current_caller, [model], Sources(model)))


def stop(model: Any) -> None:
    """Keep what was heard for the model's next fit. Without `listen` it does nothing."""
    if fallbacks := _listening.pop(id(model), None):
        fallbacks.close()
        if work := [work for trace in fallbacks.take() for work in trace.work]:
            _heard[model] = work


def take(model: Any) -> list[HostWork]:
    return _heard.pop(model, []) if _heard else []
