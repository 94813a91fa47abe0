"""Records timing events in a torch stream and asks whether it is idle, without ever waiting."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from typing_extensions import override

from ...runtime.interrupts import suppress
from ..base import DeviceStream
from .capture import Driver, load_driver
from .devices import module_of

_Result = TypeVar("_Result")


def stream_of(device: Any) -> DeviceStream:
    """Return the calling thread's current stream on `device`."""
    module = module_of(device)
    if not (hasattr(module, "current_stream") and hasattr(module, "Event")):
        return DeviceStream()
    stream = _Stream(module, device)
    if device.type != "cuda":
        return stream
    driver = load_driver()
    return _CudaStream(stream, device, driver) if driver else DeviceStream()


class _Stream(DeviceStream):
    """A stream of any torch device. It makes no call while its own thread captures a graph."""

    def __init__(self, module: Any, device: Any) -> None:
        # The stream is named, so that no context opens on whichever device is the current one.
        self.stream = module.current_stream(device)
        self._event = module.Event
        self._capturing = getattr(module, "is_current_stream_capturing", bool)

    @override
    def record_event(self) -> Any:
        if self._capturing():
            return None
        event = self._event(enable_timing=True)
        event.record(self.stream)
        return event

    @override
    def elapsed_s(self, first: Any, last: Any) -> float | None:
        if self._capturing() or not last.query():
            return None
        return max(float(first.elapsed_time(last)), 0) / 1e3

    @override
    def is_idle(self) -> bool | None:
        return None if self._capturing() else bool(self.stream.query())

    @override
    def idle_query(self) -> Callable[[], bool | None]:
        query: Callable[[], bool] = self.stream.query
        return query


class _CudaStream(DeviceStream):
    """Wraps a `_Stream` so that its calls break no capture, on any thread or stream."""

    def __init__(self, plain: _Stream, device: Any, driver: Driver) -> None:
        self._plain = plain
        self._device = device
        self._driver = driver
        self._can_be_captured = plain.stream != torch.cuda.default_stream(device)

    @override
    def record_event(self) -> Any:
        event = self._unless_capturing(self._plain.record_event)
        # A capture that began meanwhile is unharmed by the event, but would be by a query of it.
        if self._can_be_captured and self._driver.is_capturing(self._plain.stream):
            return None
        return event

    @override
    def elapsed_s(self, first: Any, last: Any) -> float | None:
        return self._unless_capturing(self._plain.elapsed_s, first, last)

    @override
    def is_idle(self) -> bool | None:
        return self._unless_capturing(self._plain.is_idle)

    @override
    def idle_query(self) -> Callable[[], bool | None]:
        """Return a query for the default stream only.

        The training thread could begin to capture a side stream between a check and a query.
        """
        return super().idle_query() if self._can_be_captured else self.is_idle

    def _unless_capturing(self, call: Callable[..., _Result], *args: Any) -> _Result | None:
        with torch.cuda.device(self._device):
            return None if self._is_capturing() else self._driver.relaxed(call, *args)

    def _is_capturing(self) -> bool:
        """Whether a capture is under way that a call on this stream would break.

        torch is asked first, which gives the thread the context that the driver needs.
        """
        with suppress(RuntimeError):  # a stream that the default one would wait for is captured
            current = torch.cuda.is_current_stream_capturing()
            return bool(current or self._driver.is_capturing(self._plain.stream))
        return True
