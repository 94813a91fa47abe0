"""A flag with which one thread wakes or stops another."""

import contextlib
import threading


class Flag:
    """A `threading.Event` for one waiting thread, which the main thread can use safely.

    An interrupt within `Event.set` can leave its lock held, and the thread waiting for good.
    """

    def __init__(self) -> None:
        self._is_set = False
        self._gate = threading.Lock()  # open while the flag is set
        self._gate.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        with contextlib.suppress(RuntimeError):  # it is open already
            self._gate.release()

    def clear(self) -> None:
        self._is_set = False
        self._gate.acquire(blocking=False)

    def wait(self, seconds: float | None = None) -> bool:
        """Block until the flag is set or `seconds` have passed. Returns whether it is set."""
        if not self._is_set:
            self._gate.acquire(timeout=-1 if seconds is None else max(seconds, 0))
        return self._is_set
