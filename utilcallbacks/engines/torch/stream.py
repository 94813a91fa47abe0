"""A torch device's stream: timestamps in it, and whether it has run dry. Nothing here waits."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ...runtime.interrupts import suppress
from ..base import DeviceStream
from .capture import Driver, load_driver
from .devices import module_of

_Result = TypeVar("_Result")


def queue_of(device: Any) -> DeviceStream:
    """The calling thread's current stream on `device`."""
    module = module_of(device)
    if not (hasattr(module, "current_stream") and hasattr(module, "Event")):
        return DeviceStream()
    stream = _Stream(module, device)
    if device.type != "cuda":
        return stream
    driver = load_driver()
    return _CudaStream(stream, device, driver) if driver else DeviceStream()


class _Stream(DeviceStream):
    """It makes no call while its own thread captures a graph."""

    def __init__(self, module: Any, device: Any) -> None:
        # The stream is named, so that no context opens on whichever device is the current one.
        self.stream = module.current_stream(device)
        self._event = module.Event
        self._capturing = getattr(module, "is_current_stream_capturing", bool)

    def mark(self) -> Any:
        if self._capturing():
            return None
        event = self._event(enable_timing=True)
        event.record(self.stream)
        return event

    def between(self, first: Any, last: Any) -> float | None:
        if self._capturing() or not last.query():
            return None
        return max(float(first.elapsed_time(last)), 0) / 1e3

    def is_empty(self) -> bool | None:
        return None if self._capturing() else bool(self.stream.query())

    def watcher(self) -> Callable[[], bool | None]:
        query: Callable[[], bool] = self.stream.query
        return query


class _CudaStream(DeviceStream):
    """Makes a `_Stream`'s calls so that they break no capture, on any thread or stream."""

    def __init__(self, plain: _Stream, device: Any, driver: Driver) -> None:
        self._plain = plain
        self._device = device
        self._driver = driver
        self._can_be_captured = plain.stream != torch.cuda.default_stream(device)

    def mark(self) -> Any:
        event = self._unless_capturing(self._plain.mark)
        # A capture that began meanwhile is unharmed by the event, but would be by a query of it.
        if self._can_be_captured and self._driver.is_capturing(self._plain.stream):
            return None
        return event

    def between(self, first: Any, last: Any) -> float | None:
        return self._unless_capturing(self._plain.between, first, last)

    def is_empty(self) -> bool | None:
        return self._unless_capturing(self._plain.is_empty)

    def watcher(self) -> Callable[[], bool | None]:
        """The training thread could begin to capture a side stream between a check and a query."""
        return super().watcher() if self._can_be_captured else self.is_empty

    def _unless_capturing(self, call: Callable[..., _Result], *args: Any) -> _Result | None:
        with torch.cuda.device(self._device):
            return None if self._is_capturing() else self._driver.relaxed(call, *args)

    def _is_capturing(self) -> bool:
        """torch is asked first, which gives the thread the context that the driver needs."""
        with suppress(RuntimeError):  # a stream that the default one would wait for is captured
            current = torch.cuda.is_current_stream_capturing()
            return bool(current or self._driver.is_capturing(self._plain.stream))
        return True
