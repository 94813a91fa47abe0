"""Tells a fit's own hooks from those of a run that is started inside it, by the call stack.

A callback may evaluate, predict or train with the same callbacks, and the framework then calls
the monitor's hooks just as it does for the fit itself.
"""

import sys
from collections.abc import Collection, Iterator
from types import FrameType


def frames_until(outer: FrameType | None) -> Iterator[FrameType]:
    """This thread's frames, from the caller's out to `outer`, which is left out."""
    frame = sys._getframe().f_back
    while frame is not None and frame is not outer:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def calls_of(
    functions: Collection[str], packages: Collection[str], outer: FrameType | None = None
) -> list[FrameType]:
    """The calls of these packages' `functions` that are under way within `outer`, latest first."""
    return [
        frame
        for frame in frames_until(outer)
        if frame.f_code.co_name in functions and package_of(frame) in packages
    ]
