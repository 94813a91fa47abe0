"""Reports the start and the end of the garbage collector's full collections."""

import gc
import sys
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from types import FrameType
from typing import Any

from .finalizers import Shield

_FULL = 2  # the oldest generation


class FullCollections:
    """Calls `on_start` and `on_stop` around each full collection, on the thread that collects.

    `on_stop` gets the frame that caused the collection.

    The collector calls `callback(phase, info)`. A Python function there would lose interrupts (see
    `finalizers`), and a `Shield` passes no arguments on. So two builtins are registered: the first
    stores `info`, and the second is `getattr(self, phase, info)`, which runs one of the properties.
    """

    # Named after the collector's two phases. Reading one calls its shield.
    start = property(methodcaller("_call_started", None))
    stop = property(methodcaller("_call_stopped", None))

    def __init__(
        self, on_start: Callable[[], object], on_stop: Callable[[FrameType | None], object]
    ) -> None:
        self._on_start = on_start
        self._on_stop = on_stop
        self._start_shield = Shield(self._started)
        self._stop_shield = Shield(self._stopped)
        self._call_started = self._start_shield.call
        self._call_stopped = self._stop_shield.call
        self._info: dict[str, dict[str, int]] = {}
        self._callbacks: list[Any] = [self._info.__setitem__, partial(getattr, self)]

    def attach(self) -> None:
        gc.callbacks.extend(self._callbacks)

    def close(self) -> None:
        for callback in reversed(self._callbacks):
            if callback in gc.callbacks:
                gc.callbacks.remove(callback)
        self._start_shield.close()
        self._stop_shield.close()

    def _started(self) -> None:
        if self._info["start"]["generation"] == _FULL:
            self._on_start()

    def _stopped(self) -> None:
        if self._info["stop"]["generation"] == _FULL:
            self._on_stop(sys._getframe(1).f_back)  # past the shield
