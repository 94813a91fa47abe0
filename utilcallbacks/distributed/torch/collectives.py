"""Times the collectives that Python code makes: a logged mean, a barrier, FSDP's gathers.

The process group's methods are wrapped, not `torch.distributed`'s functions, which torch.compile
knows by their identity and scripts import by name.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from ...engines.base import DeviceStream
from ...engines.torch.devices import module_of
from ...engines.torch.stream import queue_of
from ..job import CollectiveListener
from . import private

_VERBS = (
    "allreduce",
    "allgather",
    "all_gather",
    "alltoall",
    "all_to_all",
    "barrier",
    "broadcast",
    "gather",
    "reduce",
    "scatter",
)

_lock = threading.RLock()  # in Python 3.14 an interrupt at a `with` can leave it held
_listeners: tuple["Collectives", ...] = ()
_wrapped: list[tuple[Any, str, Any, Any]] = []  # owner, name, what was there, and the wrapper


class Collectives:
    """One monitor's share in the wrappers, which stay until the last monitor has closed."""

    def __init__(
        self,
        stopwatch: CollectiveListener,
        device: Callable[[], Any],
        on_counted: Callable[[Any], None],
    ) -> None:
        self.stopwatch = stopwatch
        self._device = device
        self._on_counted = on_counted
        self._main: Any = None
        self._queues: dict[Any, DeviceStream] = {}

    def attach(self) -> None:
        global _listeners
        self._main = self._stream()
        with _lock:
            _listeners = (*_listeners, self)
            if not _wrapped:
                _wrap_all()

    def close(self) -> None:
        global _listeners
        with _lock:
            _listeners = tuple(listener for listener in _listeners if listener is not self)
            while _wrapped and not _listeners:
                owner, name, before, wrapper = _wrapped[-1]
                if vars(owner).get(name) is wrapper:  # under someone else's, it passes calls on
                    setattr(owner, name, before)
                del _wrapped[-1]

    def begin(self, new: bool) -> tuple[Any, DeviceStream | None] | None:
        stopwatch = self.stopwatch
        if threading.get_ident() != stopwatch.thread and private.backward_pass() is None:
            return None  # such as a checkpoint's writer, for which training does not wait
        stopwatch.enter(new)
        if not stopwatch.timing:
            return None, None
        stream = self._stream()
        queue = None
        if self._main is not None and stream != self._main:
            if stream not in self._queues:
                self._queues[stream] = queue_of(self._device())
            queue = self._queues[stream]
        return stopwatch.now(queue), queue

    def end(self, first: Any, queue: DeviceStream | None) -> None:
        self.stopwatch.leave()
        if first is not None:
            last = self.stopwatch.now(queue)
            self.stopwatch.count(first, last)
            if queue is None:
                self._on_counted(last)

    def _stream(self) -> Any:
        device = self._device()
        current = getattr(device and module_of(device), "current_stream", None)
        return current(device) if current else None


def _unwrap_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    for listener in _listeners:
        listener.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unwrap_in_child)


def _wrap_all() -> None:
    group = torch.distributed.ProcessGroup
    work = torch.distributed.Work
    methods = [(group, name) for name in vars(group) if name.lstrip("_").startswith(_VERBS)]
    for owner, name in [*methods, *private.buffer_broadcast(), (work, "wait")]:
        wrapper = _timed(getattr(owner, name), name, new=owner is not work)
        if owner is torch.distributed:  # a compiled DDP module would try to trace into it
            wrapper = torch.compiler.disable(wrapper)
        _wrapped.append((owner, name, vars(owner)[name], wrapper))
        setattr(owner, name, wrapper)


def _timed(original: Callable[..., Any], name: str, new: bool) -> Callable[..., Any]:
    def timed(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(self, *args, **kwargs)
        spans = [(each, each.stopwatch.attempt(each.begin, new)) for each in _listeners]
        try:
            return original(self, *args, **kwargs)  # torch's own call, which the monitor only times
        finally:
            for each, span in spans:
                if span:
                    each.stopwatch.attempt(each.end, *span)

    # pybind11 tells a Python subclass's call to its base from a new call by the caller's name.
    timed.__code__ = timed.__code__.replace(co_name=name)
    return timed
