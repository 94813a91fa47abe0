"""Inside a script under `utilcallbacks run`: gives each fit a monitor, unless it has its own."""

import copy
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from ..monitor.base import MonitorBase
from ..outputs.console import Console
from ..records.masking import mask_text
from ..runtime.interrupts import from_signal_handler

_CALLBACKS_AT = 5  # in Keras's fit(x, y, batch_size, epochs, verbose, callbacks)


def attach(framework: Any) -> None:
    """`framework` is Keras or one of Lightning's namespaces, just imported."""
    keras = "keras" in framework.__name__
    owner = getattr(framework, "Model" if keras else "Trainer", None)
    if owner is not None:  # else it is some other module of that name
        owner.fit = (_keras_fit if keras else _lightning_fit)(owner.fit, framework)


def _lightning_fit(fit: Callable[..., Any], lightning: Any) -> Callable[..., Any]:
    """Lightning itself drops our monitor if `configure_callbacks` returns one."""

    @functools.wraps(fit)
    def monitored_fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        callbacks = trainer.callbacks
        monitor = None if _has_monitor(callbacks) else _new_monitor("lightning")
        if monitor is not None:
            saves = (isinstance(c, lightning.callbacks.Checkpoint) for c in callbacks)
            at = next((index for index, does in enumerate(saves) if does), len(callbacks))
            trainer.callbacks = [*callbacks[:at], monitor, *callbacks[at:]]
        try:
            return fit(trainer, *args, **kwargs)
        finally:
            if monitor is not None:
                trainer.callbacks = [c for c in trainer.callbacks if c is not monitor]

    return monitored_fit


def _keras_fit(fit: Callable[..., Any], keras: Any) -> Callable[..., Any]:
    @functools.wraps(fit)
    def monitored_fit(model: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > _CALLBACKS_AT:
            callbacks = _with_monitor(args[_CALLBACKS_AT], model, keras)
            args = (*args[:_CALLBACKS_AT], callbacks, *args[_CALLBACKS_AT + 1 :])
        else:
            kwargs["callbacks"] = _with_monitor(kwargs.get("callbacks"), model, keras)
        return fit(model, *args, **kwargs)

    return monitored_fit


def _with_monitor(given: Any, model: Any, keras: Any) -> Any:
    """The script's own list is left as it is."""
    whole = isinstance(given, keras.callbacks.CallbackList)
    callbacks = list(_flat(given.callbacks if whole else given))
    monitor = None if _has_monitor(callbacks) else _new_monitor("keras")
    if monitor is None:
        return given
    if not whole:
        return [*callbacks, monitor]
    monitor.set_model(model)  # `fit` does this only for a list that it makes itself
    monitor.set_params(getattr(given, "params", None) or {})
    extended = copy.copy(given)
    extended.callbacks = [*callbacks, monitor]
    return extended


def _flat(nested: Any) -> Iterator[Any]:
    if isinstance(nested, dict):
        nested = [nested[key] for key in sorted(nested)]
    if isinstance(nested, list | tuple):
        for item in nested:
            yield from _flat(item)
    elif nested is not None:
        yield nested


def _has_monitor(callbacks: list[Any]) -> bool:
    return any(isinstance(callback, MonitorBase) for callback in callbacks)


def _new_monitor(adapter: str) -> Any:
    try:
        return importlib.import_module(f"..{adapter}", __package__).GPUMonitor()
    except Exception as error:  # such as a framework that is too old: the script must still run
        if from_signal_handler(error):
            raise
        why = mask_text(repr(error))
        Console().say(f"could not attach the monitor, and training goes on: {why}")
        return None
