"""A torch device's stream: timestamps in it, and whether it has run dry. Nothing here waits."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..engine import DeviceQueue
from .devices import module_of

_RELAXED_CAPTURE = 2


def queue_of(device: Any) -> DeviceQueue:
    module = module_of(device)
    has_streams = hasattr(module, "current_stream") and hasattr(module, "Event")
    return _Stream(module, device) if has_streams else DeviceQueue()


class _Stream(DeviceQueue):
    """A mark or a query would break a graph capture, so there are none during one."""

    def __init__(self, module: Any, device: Any) -> None:
        # The stream is named, so that no context opens on whichever device is the current one.
        self._stream = module.current_stream(device)
        self._event = module.Event
        self._capturing = getattr(module, "is_current_stream_capturing", bool)
        self._is_cuda = device.type == "cuda"

    def mark(self) -> Any:
        if self._capturing():
            return None
        event = self._event(enable_timing=True)
        event.record(self._stream)
        return event

    def between(self, first: Any, last: Any) -> float | None:
        if self._capturing() or not last.query():
            return None
        return max(float(first.elapsed_time(last)), 0) / 1e3

    def is_empty(self) -> bool | None:
        return None if self._capturing() else bool(self._stream.query())

    def watcher(self) -> Callable[[], bool | None]:
        if self._is_cuda and not _relax_capture_on_this_thread():
            return super().watcher()
        query: Callable[[], bool] = self._stream.query
        return query


def _relax_capture_on_this_thread() -> bool:
    """Without this, a query from any thread breaks a capture that is under way on another."""
    library, prefix = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1", "cu"
    if getattr(torch.version, "hip", None):
        library, prefix = "libamdhip64.so", "hip"
    try:
        exchange = getattr(ctypes.CDLL(library), f"{prefix}ThreadExchangeStreamCaptureMode")
    except (OSError, AttributeError):
        return False
    return bool(exchange(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))) == 0)
