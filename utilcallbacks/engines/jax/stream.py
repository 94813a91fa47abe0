"""Follows the GPU's progress through JAX's arrays, where no step hands its result over.

JAX returns a program's arrays before it has computed them, and has no events. So the newest array
that is not ready stands for the end of the queue. No array's data is read.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import jax
from typing_extensions import override

from ...runtime import clock
from ..base import DeviceStream

# JAX lists its arrays newest first. A few batches may have been uploaded since the latest step.
_NEWEST = 64


class _Event:
    """The moment at which the work that was queued at its creation is done."""

    def __init__(self) -> None:
        self.reached_at: float | None = None
        if (array := _newest_unready()) is None:
            self.reached_at = clock.now()
        else:
            # A thread of its own begins to wait at once, before the next step can donate the array.
            threading.Thread(target=self._wait, args=(array,), name="utilcallbacks-event").start()

    def _wait(self, array: Any) -> None:
        with contextlib.suppress(RuntimeError, ValueError):  # the user's code gets a step's error
            array.block_until_ready()
        self.reached_at = clock.now()


class ArrayStream(DeviceStream):
    """The queue of JAX's default backend. The training thread never waits for it."""

    @override
    def record_event(self) -> _Event:
        return _Event()

    @override
    def elapsed_s(self, first: _Event, last: _Event) -> float | None:
        if first.reached_at is None or last.reached_at is None:
            return None
        return max(last.reached_at - first.reached_at, 0)

    @override
    def is_idle(self) -> bool:
        return _newest_unready() is None

    @override
    def idle_query(self) -> Callable[[], bool | None]:
        return self.is_idle


def _newest_unready() -> Any:
    for array in jax.live_arrays()[:_NEWEST]:
        with contextlib.suppress(RuntimeError, ValueError):  # it has just been donated
            if not array.is_deleted() and not array.is_ready():
                return array
    return None
