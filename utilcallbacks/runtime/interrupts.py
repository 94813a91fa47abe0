"""Tells what a signal handler has raised from a failure of the code that it interrupted.

Python runs a handler on the main thread, between any two calls. So the `TimeoutError` of the user's
alarm can come out of any line of ours, and has to reach the user all the same.
"""

import inspect
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from types import CodeType, FrameType


def from_signal_handler(error: BaseException) -> bool:
    """Whether a signal handler raised `error`, as its traceback shows. Ctrl-C counts."""
    if isinstance(error, KeyboardInterrupt):
        return True
    installed = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    # A handler may have uninstalled itself or deleted its arguments, so either sign will do.
    return any(
        frame.f_code in installed or _has_handler_arguments(frame, caller)
        for caller, frame in pairwise(frames)
    )


@contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, except for a handler's error: `TimeoutError` is an `OSError`."""
    try:
        yield
    except kinds as error:
        if from_signal_handler(error):
            raise


def _code_of(handler: object) -> CodeType | None:
    """The code that a call of a function, a method, a partial or a callable object starts in."""
    while isinstance(handler, partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _has_handler_arguments(frame: FrameType, caller: FrameType) -> bool:
    """A handler is given the signal's number, and then the frame that it interrupts."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    return any(
        second is caller and isinstance(first, int) and first in signal.valid_signals()
        for first, second in pairwise(arguments)
    )
