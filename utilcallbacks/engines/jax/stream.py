"""Follows the GPU's progress through JAX's arrays.

JAX returns a program's arrays before it has computed them, and has no events. So the newest arrays
that are not ready stand for the end of the queue. No array's data is read.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from typing_extensions import override

from ...runtime import clock
from ..base import DeviceStream

# JAX lists its arrays newest first. A few batches may have been uploaded since the latest step.
_NEWEST = 64
_MAX_STEP_OUTPUTS = 4096
# What JAX raises for an array that has been donated, or whose program has failed.
_GONE = (RuntimeError, ValueError)


class _Waiter:
    """Notes when a program is done, on a thread that lasts until then.

    It waits for the first of the `outputs` that has not been donated to the next step.
    """

    def __init__(self, outputs: list[Any], earlier: "_Waiter | None") -> None:
        self.outputs = outputs
        self.done_at: float | None = None
        self._earlier = earlier
        self._thread = threading.Thread(target=self._wait, name="utilcallbacks-event")
        self._thread.start()

    def _wait(self) -> None:
        for array in self.outputs:
            with contextlib.suppress(*_GONE):
                array.block_until_ready()
                break
        if self._earlier:  # the queue is in order, also if every output was gone
            self._earlier._thread.join()
        self.done_at = clock.now()
        self.outputs = []
        self._earlier = None


class _Event(NamedTuple):
    """A moment on the host, with the last of the work that was queued then."""

    recorded_at: float
    queued: _Waiter | None

    @property
    def reached_at(self) -> float | None:
        if self.queued is None:
            return self.recorded_at
        done_at = self.queued.done_at
        return None if done_at is None else max(done_at, self.recorded_at)


class ArrayStream(DeviceStream):
    """The queue of JAX's default backend. The training thread never waits for it."""

    def __init__(self) -> None:
        self._latest: _Waiter | None = None

    @override
    def record_event(self) -> _Event:
        arrays = jax.live_arrays()
        newest = next(filter(_is_queued, arrays[:_NEWEST]), None)
        if newest is None:
            return _Event(clock.now(), None)
        latest = self._latest
        if latest is None or not any(newest is array for array in latest.outputs[-1:]):
            # A loss is not donated, and keeping it takes no memory to speak of.
            scalars = (array for array in arrays[:_MAX_STEP_OUTPUTS] if not array.shape)
            self._latest = _Waiter([*filter(_is_queued, scalars), newest], latest)
        return _Event(clock.now(), self._latest)

    @override
    def elapsed_s(self, first: _Event, last: _Event) -> float | None:
        start = first.reached_at
        end = last.reached_at
        return None if start is None or end is None else max(end - start, 0)

    @override
    def is_idle(self) -> bool:
        return not any(map(_is_queued, jax.live_arrays()[:_NEWEST]))

    @override
    def idle_query(self) -> Callable[[], bool | None]:
        return self.is_idle


def _is_queued(array: Any) -> bool:
    try:
        return not array.is_deleted() and not array.is_ready()
    except _GONE:
        return False
