"""Reads a running frame's variables, without changing them or keeping them alive.

Before Python 3.13 `f_locals` is a snapshot that the frame keeps, and with it tensors that the step
would free. Python also writes the snapshot back into the frame after each call of a hook.
"""

import ctypes
import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

_HAS_SNAPSHOTS = sys.version_info < (3, 13)
# Python 3.10 takes a snapshot for each call of a hook, and later ones only if there has been one.
ALWAYS_SNAPSHOTS = sys.version_info < (3, 11)
_GIVE_LOCALS = frozenset({"locals", "vars", "f_locals"})
# What follows `locals()` in `"x" in locals()`, `locals().items()` and `f(**locals())`.
_ONLY_READS = ("CONTAINS_OP", "LOAD_ATTR", "LOAD_METHOD", "DICT_MERGE")


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame` and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def holds_its_snapshot(code: CodeType) -> bool:
    """Whether the code may keep the dict from `locals()`, which a hook would change under it."""
    return _HAS_SNAPSHOTS and not _GIVE_LOCALS.isdisjoint(code.co_names) and _keeps_locals(code)


@lru_cache(maxsize=256)
def _keeps_locals(code: CodeType) -> bool:
    is_given = False
    for one, following in pairwise(dis.get_instructions(code)):
        if one.opname == "LOAD_GLOBAL" and one.argval in _GIVE_LOCALS:
            is_given = "CALL" in following.opname  # unlike `vars(self)`
        elif (one.opname, one.argval) == ("LOAD_ATTR", "f_locals"):
            is_given = following.opname.startswith("STORE_")
        if is_given and "CALL" not in following.opname:
            if following.opname not in _ONLY_READS:
                return True
            is_given = False
    return False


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
    take = partial(getattr, frame, "f_locals")
    # After this no write-back is pending, which would take an empty snapshot for a `del` of each.
    write_back = partial(ctypes.pythonapi.PyFrame_LocalsToFast, ctypes.py_object(frame), 0)
    # `map` calls both from C. Between two lines, another thread or a signal's handler could set a
    # closure's variable, and the write-back would undo that.
    snapshot, _ = list(map(partial.__call__, (take, write_back)))
    if sys.getrefcount(snapshot) <= 3:  # no debugger holds it
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
