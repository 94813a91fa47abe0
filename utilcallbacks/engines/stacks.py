"""Walks the calling thread's Python stack."""

from collections.abc import Iterator
from types import FrameType

Frame = tuple[str, int, str]  # file, line and function


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and then each of its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def stack_from(frame: FrameType | None) -> list[Frame]:
    """Return the file, line and function of `frame` and its callers, innermost first."""
    return [(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in outwards(frame)]
