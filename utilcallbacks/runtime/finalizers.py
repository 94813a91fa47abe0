"""Runs our code where Python discards exceptions, without losing an interrupt.

What a `__del__`, a weak reference's callback or a garbage collector's callback raises is printed
and dropped. A signal's handler runs in the next Python code, so a Ctrl-C during a collection would
be raised in our callback, and be lost. Plain code cannot prevent that, so it takes three steps:

1. Our function is called from a generator that is suspended inside a `try`. A `try` in an ordinary
   function would not do, since handlers run as a function is entered, before its first line.
2. The generator keeps the error that it catches, and `Py_AddPendingCall` has it raised again where
   Python serves signals: in the main thread's next Python code.
3. That has to be the user's code and not ours. So the generator only yields the request for the
   pending call, and builtins alone resume the generator and then make the request.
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
# Each step calls the function, and yields a builtin to call once the generator is suspended again.
_Steps = Generator[Callable[[], object], None, None]


class Shield:
    """Turns `function` into `call`, a callback that loses no interrupt and ignores its argument.

    `function` has to guard itself: of its errors, only a signal handler's is passed on.
    """

    def __init__(self, function: Callable[[], object]) -> None:
        self._steps = _call_each_time(function)
        self.call = _as_builtin(self._steps)

    def close(self) -> None:
        """End the generator. On Python 3.10, freeing it within its `try` runs signal handlers."""
        with suppress(ValueError):  # it is running, on another thread
            self._steps.close()


def when_dropped(value: object, function: Callable[[], object]) -> object:
    """Call `function`, shielded, when `value` is freed. Keep the result alive until then."""
    return weakref.ref(value, _as_builtin(_call_once(function)))


def delays_interrupts(function: _Function) -> _Function:
    """Decorate clean-up that a held interrupt must not skip. It has to end with `raise_held`."""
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
    """`lambda _: next(steps)()`, made of builtins so that it runs no Python code of its own.

    The argument lands in the default of `next`.
    """
    next(steps)  # into its `try`
    return partial(next, map(methodcaller("__call__"), steps))


def _call_each_time(function: Callable[[], object]) -> _Steps:
    afterwards: Callable[[], object] = _DO_NOTHING
    while True:
        try:
            while True:  # handlers also run at a loop's jump, so that has to be inside the `try`
                yield afterwards
                afterwards = _DO_NOTHING
                function()
        except GeneratorExit:
            return
        except BaseException as error:
            _HELD.error = error
            afterwards = _RAISE_SOON


def _call_once(function: Callable[[], object]) -> _Steps:
    afterwards: Callable[[], object] = _DO_NOTHING
    try:
        yield afterwards
        function()
    except GeneratorExit:
        return
    except BaseException as error:
        _HELD.error = error
        afterwards = _RAISE_SOON
    yield afterwards


class _HeldError:
    """Keeps the caught error, and raises it when its truth is tested.

    A pending call has to be a C function, and a ctypes callback would discard the error.
    `PyObject_IsTrue` has the right signature, calls `__bool__`, and passes its error on.
    """

    error: BaseException | None = None

    def __bool__(self) -> bool:
        interrupted = sys._getframe().f_back
        if interrupted is None or interrupted.f_code not in _DELAYING:
            raise_held()
        return False


_HELD = _HeldError()
_DELAYING: set[CodeType] = set()
_DO_NOTHING = int  # any builtin without an effect; a lambda would run signal handlers
_RAISE_SOON = partial(
    ctypes.pythonapi["Py_AddPendingCall"],
    ctypes.pythonapi["PyObject_IsTrue"],
    ctypes.py_object(_HELD),
)
