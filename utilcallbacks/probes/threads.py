"""Reads the frames of other threads safely.

Python 3.11 makes a frame's object when it is first asked for. That can start a garbage collection,
which can let the frame's thread run on and free it, and the process then crashes or deadlocks. So
each read is made by builtins alone, with the collector off, and no other thread runs meanwhile.
"""

import gc
import operator
import sys
import threading
from collections.abc import Callable
from functools import partial
from itertools import accumulate, repeat, takewhile
from types import FrameType
from typing import Any

_MOST_FRAMES = 1000


def top_frames() -> dict[int, FrameType]:
    """The innermost frame of each other thread."""
    frames: dict[int, FrameType] = _uninterrupted(sys._current_frames)
    # The caller's own would make a cycle, which keeps every frame here, and its locals, alive.
    del frames[threading.get_ident()]
    return frames


def frames_from(frame: FrameType | None, *attributes: str) -> list[Any]:
    """`frame` and those around it, innermost first, or these attributes of each."""
    if frame is None:
        return []
    outwards: Any = accumulate(repeat("f_back", _MOST_FRAMES), getattr, initial=frame)
    frames = takewhile(bool, outwards)
    wanted = map(operator.attrgetter(*attributes), frames) if attributes else frames
    found: list[Any] = _uninterrupted(partial(list, wanted))
    return found


def _uninterrupted(read: Callable[[], Any]) -> Any:
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return read()
    call = operator.attrgetter("call")(operator)  # new in 3.11
    try:
        return list(map(call, (gc.disable, read, gc.enable)))[1]
    except BaseException:
        gc.enable()
        raise
