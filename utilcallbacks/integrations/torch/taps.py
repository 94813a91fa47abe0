"""Hears of every pass over a `DataLoader` and of every optimizer's step, while anyone listens."""

import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, Protocol

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from ...engines.torch.private import set_compile_hook
from ...runtime.patches import Patches
from . import private

# Loaders round a DataLoader, which move each batch and may read ahead. The loop runs over these.
_OUTER_LOADERS = {
    "accelerate.data_loader": ("DataLoaderShard", "DataLoaderDispatcher"),
    "lightning.fabric.wrappers": ("_FabricDataLoader",),
    "lightning_fabric.wrappers": ("_FabricDataLoader",),
}


class Listener(Protocol):
    """What hears of the loaders and optimizers of one thread."""

    thread: int

    def iterate(self, loader: Any, start: Callable[[], Iterator[Any]]) -> Iterator[Any]: ...
    def updated(self, optimizer: Any) -> None: ...


_listeners: list[Listener] = []
_patches = Patches()
_changing = threading.RLock()


def listen(listener: Listener) -> None:
    """Tells it of its thread, in place of any earlier listener. A forked child tells none."""
    with _changing:
        if not _listeners:
            _patches.on_undo(_listeners.clear)
            _patches.assign(DataLoader, "__iter__", _tapped(DataLoader.__iter__))
            _patches.on_undo(register_optimizer_step_post_hook(_after_update).remove)
            for name in _OUTER_LOADERS:
                tap_outer_loaders(name)
        _listeners.append(listener)


def tap_outer_loaders(module_name: str) -> None:
    """Call it for a module that is imported while someone listens."""
    for name in _OUTER_LOADERS[module_name]:
        if loader := getattr(sys.modules.get(module_name), name, None):
            _patches.assign(loader, "__iter__", _tapped(loader.__iter__))


def stop_listening(listener: Listener) -> None:
    with _changing:
        if listener in _listeners:
            _listeners.remove(listener)
        if not _listeners:
            _patches.undo()


class CallProbe:
    """Finds the next module with weights that this thread calls.

    It has torch's global hook only until then, and never where torch.compile could see it.
    """

    def __init__(self) -> None:
        self.called: int | None = None  # the module's `id`
        self.graph_nodes = private.graph_nodes()  # as it began
        self._thread = threading.get_ident()
        self._patches = Patches()
        if not private.may_compile():
            self._patches.on_undo(register_module_forward_pre_hook(self._before_call).remove)

    def close(self) -> None:
        self._patches.undo()

    def _before_call(self, module: Any, _: object) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        if any(True for _ in torch.nn.Module.parameters(module)):
            self.called = id(module)
            self.close()


def current_listener() -> Listener | None:
    """The one that hears of this thread."""
    thread = threading.get_ident()
    for listener in reversed(_listeners):
        if listener.thread == thread:
            return listener
    return None


def _tapped(original: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    @wraps(original)
    def iterate(self: Any) -> Iterator[Any]:
        listener = None if torch.compiler.is_compiling() else current_listener()
        return listener.iterate(self, partial(original, self)) if listener else original(self)

    return iterate


def _after_update(optimizer: Any, args: object, kwargs: object) -> None:
    if torch.compiler.is_compiling():
        return
    compile_hook = set_compile_hook(None)  # the caller may be a part of compiled code
    try:
        if listener := current_listener():
            listener.updated(optimizer)
    finally:
        set_compile_hook(compile_hook)
