"""Reads a running frame's variables, without changing them or keeping them alive.

Before Python 3.13 `f_locals` is a snapshot that the frame keeps, and with it tensors that the step
would free. Python also writes the snapshot back into the frame after each call of a hook.
"""

import ctypes
import dis
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

_HAS_SNAPSHOTS = sys.version_info < (3, 13)
# Python 3.10 takes a snapshot for each call of a hook, and later ones only if there has been one.
ALWAYS_SNAPSHOTS = sys.version_info < (3, 11)
# What follows `locals()` in `"x" in locals()`, `locals().items()` and `f(**locals())`.
_ONLY_READS = ("CONTAINS_OP", "LOAD_ATTR", "LOAD_METHOD", "DICT_MERGE")


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame` and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def holds_its_snapshot(code: CodeType) -> bool:
    """Whether the code may keep the dict from `locals()`, which a hook would change under it."""
    return _HAS_SNAPSHOTS and "locals" in code.co_names and _keeps_locals(code)


@functools.lru_cache(maxsize=256)
def _keeps_locals(code: CodeType) -> bool:
    instructions = [one for one in dis.get_instructions(code) if "CALL" not in one.opname]
    return any(
        (load.opname, load.argval) == ("LOAD_GLOBAL", "locals") and use.opname not in _ONLY_READS
        for load, use in pairwise(instructions)
    )


def resizes_a_local(code: CodeType) -> bool:
    """Whether it has a statement `x.resize(...)`, which NumPy refuses once a snapshot holds `x`."""
    if not ALWAYS_SNAPSHOTS or "resize" not in code.co_names:
        return False
    is_open = False
    for one, following in pairwise(dis.get_instructions(code)):
        if one.starts_line and one.opname == "LOAD_FAST" and following.argval == "resize":
            is_open = True
        elif one.opname.startswith(("STORE_", "RETURN_")):
            is_open = False
        elif one.opname == "POP_TOP" and is_open:
            return True
    return False


def local_values(frame: FrameType, names: Iterable[str]) -> dict[str, Any]:
    """Those of a function's variables that have one of these names."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or holds_its_snapshot(code):
        return {}
    variables = frame.f_locals
    found = {name: variables[name] for name in names if name in variables}
    del variables
    if _HAS_SNAPSHOTS and not ALWAYS_SNAPSHOTS:
        drop_snapshot(frame)
    return found


def drop_snapshot(frame: FrameType) -> None:
    """On Python 3.10, never call this from a hook: it would clear the variables themselves."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or holds_its_snapshot(code):
        return
    snapshot = frame.f_locals
    # With that, no write-back is pending, which would take an empty snapshot for a `del` of each.
    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    if sys.getrefcount(snapshot) <= 3:  # no debugger holds it
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
