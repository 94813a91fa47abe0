"""Reads other threads' frames safely.

On Python 3.11, `sys._current_frames()` and `f_back` allocate, which can start a garbage
collection in the middle of them. The other thread then runs on, and the call deadlocks or follows
a frame that is gone. Later versions collect only between bytecodes; 3.10 allocates nothing here.
"""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType


class _CollectorPause:
    def __init__(self) -> None:
        self._users, self._lock = 0, threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            ours = sys.version_info[:2] == (3, 11) and (self._users > 0 or gc.isenabled())
            if ours:
                self._users += 1
                gc.disable()
        try:
            yield
        finally:
            with self._lock:
                self._users -= ours
                if ours and not self._users:
                    gc.enable()

    def _after_fork(self) -> None:
        if self._users:
            gc.enable()
        self._users, self._lock = 0, threading.RLock()


_PAUSE = _CollectorPause()


@contextlib.contextmanager
def frames_of_threads() -> Iterator[dict[int, FrameType]]:
    """Each thread's innermost frame. Follow `f_back` only inside this context, and briefly."""
    with _PAUSE.held():
        yield sys._current_frames()
