"""Gives each fit of a script under `utilcallbacks run` a monitor, unless it has its own."""

import copy
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from ..monitor.base import MonitorBase
from ..outputs.console import Console
from ..records.masking import mask_text
from ..runtime.interrupts import from_signal_handler

_CALLBACKS_POSITION = 5  # in Keras's fit(x, y, batch_size, epochs, verbose, callbacks)


def attach(framework: Any) -> None:
    """Wrap the `fit` of a module that has just been imported: Keras, or a Lightning namespace."""
    is_keras = "keras" in framework.__name__
    owner = getattr(framework, "Model" if is_keras else "Trainer", None)
    if owner is None:  # it is some other module of that name
        return
    wrap = _wrap_keras_fit if is_keras else _wrap_lightning_fit
    owner.fit = wrap(owner.fit, framework)


def _wrap_lightning_fit(fit: Callable[..., Any], lightning: Any) -> Callable[..., Any]:
    """Wrap `Trainer.fit` to put a monitor before the checkpoint callbacks, for that fit only.

    Lightning itself drops this monitor if `configure_callbacks` returns one.
    """

    @functools.wraps(fit)
    def monitored_fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        callbacks = trainer.callbacks
        monitor = None if _has_monitor(callbacks) else _new_monitor("lightning")
        if monitor is not None:
            saves = [isinstance(callback, lightning.callbacks.Checkpoint) for callback in callbacks]
            at = saves.index(True) if any(saves) else len(callbacks)
            trainer.callbacks = [*callbacks[:at], monitor, *callbacks[at:]]
        try:
            return fit(trainer, *args, **kwargs)
        finally:
            if monitor is not None:
                trainer.callbacks = [other for other in trainer.callbacks if other is not monitor]

    return monitored_fit


def _wrap_keras_fit(fit: Callable[..., Any], keras: Any) -> Callable[..., Any]:
    """Wrap `Model.fit` to add a monitor to its `callbacks`."""

    @functools.wraps(fit)
    def monitored_fit(model: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > _CALLBACKS_POSITION:
            callbacks = _with_monitor(args[_CALLBACKS_POSITION], model, keras)
            args = (*args[:_CALLBACKS_POSITION], callbacks, *args[_CALLBACKS_POSITION + 1 :])
        else:
            kwargs["callbacks"] = _with_monitor(kwargs.get("callbacks"), model, keras)
        return fit(model, *args, **kwargs)

    return monitored_fit


def _with_monitor(given: Any, model: Any, keras: Any) -> Any:
    """Return `fit`'s `callbacks` with a monitor added. The script's own list is not changed."""
    is_callback_list = isinstance(given, keras.callbacks.CallbackList)
    callbacks = list(_flatten(given.callbacks if is_callback_list else given))
    monitor = None if _has_monitor(callbacks) else _new_monitor("keras")
    if monitor is None:
        return given
    if not is_callback_list:
        return [*callbacks, monitor]
    monitor.set_model(model)  # `fit` does this only for a list that it makes itself
    monitor.set_params(getattr(given, "params", None) or {})
    extended = copy.copy(given)
    extended.callbacks = [*callbacks, monitor]
    return extended


def _flatten(nested: Any) -> Iterator[Any]:
    """Yield the callbacks in any nest of lists, tuples and dicts, in the order that Keras does."""
    if isinstance(nested, dict):
        nested = [nested[key] for key in sorted(nested)]
    if isinstance(nested, list | tuple):
        for item in nested:
            yield from _flatten(item)
    elif nested is not None:
        yield nested


def _has_monitor(callbacks: list[Any]) -> bool:
    return any(isinstance(callback, MonitorBase) for callback in callbacks)


def _new_monitor(adapter: str) -> Any:
    """Return the `GPUMonitor` of that public module, or log why there is none and return None."""
    try:
        return importlib.import_module(f"..{adapter}", __package__).GPUMonitor()
    except Exception as error:  # such as a framework that is too old: the script must still run
        if from_signal_handler(error):
            raise
        why = mask_text(repr(error))
        Console().log(f"could not attach the monitor, and training goes on: {why}")
        return None
