"""Gives each run of a script under `utilcallbacks run` a monitor, unless it has its own."""

import atexit
import copy
import functools
import importlib
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

from ..integrations.calls import calls_of
from ..integrations.keras.framework import FRAMEWORK as KERAS
from ..integrations.passes.block import any_block_is_open
from ..monitor import launcher
from ..monitor.base import MonitorBase
from ..outputs.console import Console
from ..records.masking import mask_text
from ..runtime import clock
from ..runtime.interrupts import from_signal_handler

_LIGHTNING_METHODS = ("fit", "validate", "test", "predict")
_TRANSFORMERS_METHODS = ("train", "evaluate", "predict")
_KERAS_METHODS = {"fit": 5, "evaluate": 6, "predict": 4}  # with the position of `callbacks`
# A monitor takes milliseconds to start and end, and some scripts call `predict` for each sample.
_BRIEF_S = 0.5
_MAX_BRIEF_CALLS = 10


def attach(framework: Any) -> None:
    """Attach to a module that has just been imported, of those that sitecustomize.py lists."""
    if framework.__name__ == "torch":
        if hasattr(framework, "optim"):  # or it is some other module of that name
            _attach_to_loops()
    elif framework.__name__.endswith((".data_loader", ".wrappers")):
        from ..integrations.torch.taps import tap_outer_loaders

        tap_outer_loaders(framework.__name__)
    elif framework.__name__ == "transformers.trainer":
        _wrap_methods(framework, "Trainer", _TRANSFORMERS_METHODS, _wrap_transformers_method)
    elif "keras" in framework.__name__:
        _wrap_methods(framework, "Model", _KERAS_METHODS, _wrap_keras_method)
    else:
        _wrap_methods(framework, "Trainer", _LIGHTNING_METHODS, _wrap_lightning_method)


def _attach_to_loops() -> None:
    """Look for a loop of the script's own. If none is found, say where its model was."""
    from ..integrations.torch.last_placement import LastPlacement
    from ..integrations.torch.script import ScriptMonitor

    monitor = ScriptMonitor(on_failing=functools.partial(launcher.leave_note, launcher.FAILING))
    monitor.attach()
    placement = LastPlacement()
    placement.attach()
    launcher.before_each_run += (monitor.make_way, placement.stop)

    @atexit.register
    def note_placement() -> None:
        if sentence := placement.sentence():
            launcher.leave_note(launcher.PLACEMENT, sentence)


def _wrap_methods(
    framework: Any, class_name: str, names: Iterable[str], wrap: Callable[..., Any]
) -> None:
    if owner := getattr(framework, class_name, None):  # or it is some other module of that name
        for name in names:
            setattr(owner, name, wrap(getattr(owner, name), framework))


def _wrap_transformers_method(method: Callable[..., Any], _: Any) -> Callable[..., Any]:
    """Wrap a Trainer's method to add a monitor to its callbacks, for that call only."""

    @functools.wraps(method)
    def monitored(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        handler = trainer.callback_handler
        monitor = None if _has_monitor(handler.callbacks) else _new_monitor("transformers")
        if monitor is not None:
            handler.callbacks = [*handler.callbacks, monitor]
        try:
            return method(trainer, *args, **kwargs)
        finally:
            if monitor is not None:
                handler.callbacks = [other for other in handler.callbacks if other is not monitor]

    return monitored


def _wrap_lightning_method(method: Callable[..., Any], lightning: Any) -> Callable[..., Any]:
    """Wrap a Trainer's method to put a monitor before the checkpoint callbacks, for that call only.

    Lightning itself drops this monitor if `configure_callbacks` returns one.
    """

    @functools.wraps(method)
    def monitored(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        callbacks = trainer.callbacks
        monitor = None if _has_monitor(callbacks) else _new_monitor("lightning")
        if monitor is not None:
            saves = [isinstance(callback, lightning.callbacks.Checkpoint) for callback in callbacks]
            at = saves.index(True) if any(saves) else len(callbacks)
            trainer.callbacks = [*callbacks[:at], monitor, *callbacks[at:]]
        try:
            return method(trainer, *args, **kwargs)
        finally:
            if monitor is not None:
                trainer.callbacks = [other for other in trainer.callbacks if other is not monitor]

    return monitored


def _wrap_keras_method(method: Callable[..., Any], keras: Any) -> Callable[..., Any]:
    """Wrap a Model's method to add a monitor to its `callbacks`."""
    at = _KERAS_METHODS[method.__name__]
    brief_calls: Counter[tuple[CodeType, int]] = Counter()  # in a row, by the calling line

    def monitored(model: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > at:
            args = (*args[:at], _with_monitor(args[at], model, keras), *args[at + 1 :])
        else:
            kwargs["callbacks"] = _with_monitor(kwargs.get("callbacks"), model, keras)
        return method(model, *args, **kwargs)

    def monitored_if_worth_it(model: Any, *args: Any, **kwargs: Any) -> Any:
        if calls_of(_KERAS_METHODS, KERAS.packages):  # it is a part of the fit around it
            return method(model, *args, **kwargs)
        caller = sys._getframe(1)
        line = (caller.f_code, caller.f_lineno)
        call = monitored if brief_calls[line] < _MAX_BRIEF_CALLS else method
        began = clock.now()
        result = call(model, *args, **kwargs)
        brief_calls[line] = brief_calls[line] + 1 if clock.now() - began < _BRIEF_S else 0
        return result

    return functools.wraps(method)(monitored if method.__name__ == "fit" else monitored_if_worth_it)


def _with_monitor(given: Any, model: Any, keras: Any) -> Any:
    """Return a call's `callbacks` with a monitor added. The script's own list is not changed."""
    is_callback_list = isinstance(given, keras.callbacks.CallbackList)
    callbacks = list(_flatten(given.callbacks if is_callback_list else given))
    monitor = None if _has_monitor(callbacks) else _new_monitor("keras")
    if monitor is None:
        return given
    if not is_callback_list:
        return [*callbacks, monitor]
    monitor.set_model(model)  # Keras does this only for a list that it makes itself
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
    """Whether one is among the callbacks, or has a `with` block round the call."""
    return any_block_is_open() or any(isinstance(callback, MonitorBase) for callback in callbacks)


def _new_monitor(adapter: str) -> Any:
    """Return the `GPUMonitor` of that public module, or log why there is none and return None."""
    try:
        module = importlib.import_module(f"..{adapter}", __package__)
        return module.GPUMonitor(metrics=launcher.requested_metrics())
    except Exception as error:  # such as a framework that is too old: the script must still run
        if from_signal_handler(error):
            raise
        why = mask_text(repr(error))
        Console().log(f"could not attach the monitor, and training goes on: {why}")
        return None
