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
from ...engines.torch.stream import stream_of
from ...runtime.patches import Patches
from ..collective_timer import CollectiveTimer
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
_patches = Patches()


class Collectives:
    """One monitor's share in the wrappers, which stay until the last monitor has closed."""

    def __init__(
        self,
        timer: CollectiveTimer,
        device: Callable[[], Any],
        on_counted: Callable[[Any], None],
    ) -> None:
        self.timer = timer
        self._device = device
        self._on_counted = on_counted
        self._main: Any = None
        self._side_streams: dict[Any, DeviceStream] = {}

    def attach(self) -> None:
        global _listeners
        self._main = self._stream()
        with _lock:
            _listeners = (*_listeners, self)
            if len(_listeners) == 1:
                _patches.undo()  # in case the last `close` was interrupted
                _wrap_all()

    def close(self) -> None:
        global _listeners
        with _lock:
            _listeners = tuple(listener for listener in _listeners if listener is not self)
            if not _listeners:
                _patches.undo()

    def begin(self, new: bool) -> tuple[Any, DeviceStream | None] | None:
        """Returns the arguments for `end`, or None if training does not wait for this call."""
        timer = self.timer
        if threading.get_ident() != timer.thread and private.backward_pass() is None:
            return None  # such as a checkpoint's writer, for which training does not wait
        timer.enter(new)
        if not timer.timing:
            return None, None
        stream = self._stream()
        side_stream = None
        if self._main is not None and stream != self._main:
            if stream not in self._side_streams:
                self._side_streams[stream] = stream_of(self._device())
            side_stream = self._side_streams[stream]
        return timer.timestamp(side_stream), side_stream

    def end(self, first: Any, side_stream: DeviceStream | None) -> None:
        self.timer.leave()
        if first is not None:
            last = self.timer.timestamp(side_stream)
            self.timer.count(first, last)
            if side_stream is None:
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
        _patches.assign(owner, name, wrapper)


def _timed(original: Callable[..., Any], name: str, new: bool) -> Callable[..., Any]:
    def timed(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(self, *args, **kwargs)
        spans = [(each, each.timer.attempt(each.begin, new)) for each in _listeners]
        try:
            return original(self, *args, **kwargs)  # torch's own call, which the monitor only times
        finally:
            for each, span in spans:
                if span:
                    each.timer.attempt(each.end, *span)

    # pybind11 tells a Python subclass's call to its base from a new call by the caller's name.
    timed.__code__ = timed.__code__.replace(co_name=name)
    return timed
