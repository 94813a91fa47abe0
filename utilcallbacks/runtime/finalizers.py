"""Runs our code where Python discards exceptions, without losing an interrupt.

What a `__del__`, a weak reference's callback or a garbage collector's callback raises is printed
and dropped. A signal's handler runs in the next Python code, so a Ctrl-C during a collection would
be raised in our callback, and be lost. A `try` does not help, since handlers run as a function is
entered, before its first line. A generator that is suspended in a `try` has no such moment.

The error that it catches is raised again through `Py_AddPendingCall`, which Python serves where it
serves signals: in the main thread's next code.
"""

import ctypes
import sys
import weakref
from collections.abc import Callable, Generator
from functools import partial
from operator import methodcaller
from types import CodeType
from typing import Any, TypeVar

from .interrupts import from_signal_handler, suppress

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Each step calls the function, and gives a builtin to call once the generator has stopped again.
_Steps = Generator[Callable[[], object], None, None]


class Shield:
    """`call` is a builtin that calls `function`, and ignores its one argument.

    `function` has to guard itself: of its errors, only a signal handler's is passed on.
    """

    def __init__(self, function: Callable[[], object]) -> None:
        self._steps = _call_each_time(function)
        self.call = _as_builtin(self._steps)

    def close(self) -> None:
        """On Python 3.10 a generator that is freed within its `try` runs signal handlers."""
        with suppress(ValueError):  # it is running, on another thread
            self._steps.close()


def when_dropped(value: object, function: Callable[[], object]) -> object:
    """Call `function` as a `Shield` does when `value` is freed, if the result is still alive."""
    return weakref.ref(value, _as_builtin(_call_once(function)))


def delays_interrupts(function: _Function) -> _Function:
    """Mark clean-up that a held interrupt must not skip. It has to end with `raise_held`."""
    _DELAYING.add(function.__code__)
    return function


def raise_held() -> None:
    """Raise what a signal handler has raised behind a shield, if it is still held."""
    error, _HELD.error = _HELD.error, None
    try:
        if error is not None and from_signal_handler(error):
            raise error
    finally:
        del error  # its traceback holds this frame


def _as_builtin(steps: _Steps) -> Callable[[object], object]:
    """A pending call that Python code made would be served before that code had returned."""
    next(steps)  # into its `try`
    return partial(next, map(methodcaller("__call__"), steps))


def _call_each_time(function: Callable[[], object]) -> _Steps:
    afterwards: Callable[[], object] = _NOTHING
    while True:
        try:
            while True:
                yield afterwards
                afterwards = _NOTHING
                function()
        except GeneratorExit:
            return
        except BaseException as error:
            _HELD.error = error
            afterwards = _RAISE_SOON


def _call_once(function: Callable[[], object]) -> _Steps:
    afterwards: Callable[[], object] = _NOTHING
    try:
        yield afterwards
        function()
    except GeneratorExit:
        return
    except BaseException as error:
        _HELD.error = error
        afterwards = _RAISE_SOON
    yield afterwards


class _Held:
    """The pending call is `PyObject_IsTrue(this)`, a C function with the signature it needs."""

    error: BaseException | None = None

    def __bool__(self) -> bool:
        interrupted = sys._getframe().f_back
        if interrupted is None or interrupted.f_code not in _DELAYING:
            raise_held()
        return False


_HELD = _Held()
_DELAYING: set[CodeType] = set()
_NOTHING = int  # a builtin with no effect
_RAISE_SOON = partial(
    ctypes.pythonapi["Py_AddPendingCall"],
    ctypes.pythonapi["PyObject_IsTrue"],
    ctypes.py_object(_HELD),
)
