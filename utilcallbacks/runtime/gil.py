"""Gets a background thread the GIL quickly, for a moment.

Python makes a thread wait until another has held the GIL for 5 ms on end. By then short host code
has reached the next op, and a stack sample would blame the op. And a loop of tiny ops drops the GIL
and takes it back so often that the wait lasts tens of milliseconds, with a system call by the
training thread at each drop.
"""

import os
import sys
import threading

_QUICK_SWITCH_S = 3e-6  # as good as none, and a value that no user picks
_ROUNDING_S = 1e-9  # the interval is stored rounded down to microseconds


def _is_quick() -> bool:
    return abs(sys.getswitchinterval() - _QUICK_SWITCH_S) < 5e-7


class _SwitchInterval:
    """Keeps Python's switch interval short while any thread is in a hurry.

    The interval is one setting for the whole process, so the threads share this under a lock.
    """

    def __init__(self) -> None:
        self._hurried: set[object] = set()
        self._usual = sys.getswitchinterval()
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def hurry(self, who: object) -> None:
        """Shorten the interval until `relax` is called with the same `who`."""
        with self._lock:
            if not self._hurried and not _is_quick():  # the user may have put back ours
                self._usual = sys.getswitchinterval()
            self._hurried.add(who)
            if len(self._hurried) == 1:
                sys.setswitchinterval(_QUICK_SWITCH_S + _ROUNDING_S)

    def relax(self, who: object) -> None:
        """End the hurry of `who`, if it has one. Any thread may call it."""
        if who in self._hurried:
            with self._lock:
                if self._hurried == {who}:
                    self._restore()
                self._hurried.discard(who)

    def _restore(self) -> None:
        if _is_quick():  # unless the user set it since
            sys.setswitchinterval(self._usual + _ROUNDING_S)

    def _after_fork(self) -> None:
        if self._hurried:
            self._restore()
        self._hurried = set()
        self._lock = threading.Lock()


_INTERVAL = _SwitchInterval()
hurry = _INTERVAL.hurry
relax = _INTERVAL.relax
