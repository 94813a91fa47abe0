"""Reads a running frame's variables, without changing them or keeping them alive.

Before Python 3.13 `f_locals` is a snapshot that the frame keeps, and with it tensors that the step
would free. Python also writes the snapshot back into the frame after each call of a hook.
"""

import ctypes
import dis
import inspect
import sys
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

_HAS_SNAPSHOTS = sys.version_info < (3, 13)
# Python 3.10 takes a snapshot for each call of a hook, and later ones only if there has been one.
ALWAYS_SNAPSHOTS = sys.version_info < (3, 11)
_LOCALS_GETTERS = frozenset({"locals", "vars", "f_locals"})
# What follows `locals()` in `"x" in locals()`, `locals().items()` and `f(**locals())`.
_ONLY_READS = ("CONTAINS_OP", "LOAD_ATTR", "LOAD_METHOD", "DICT_MERGE")


def holds_its_snapshot(code: CodeType) -> bool:
    """Whether the code may keep the dict from `locals()`, which a hook would change under it."""
    return _HAS_SNAPSHOTS and not _LOCALS_GETTERS.isdisjoint(code.co_names) and _keeps_locals(code)


@lru_cache(maxsize=256)
def _keeps_locals(code: CodeType) -> bool:
    """Whether the bytecode gets the dict of its locals, and does more than read it at once."""
    has_locals = False
    for instruction, following in pairwise(dis.get_instructions(code)):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in _LOCALS_GETTERS:
            has_locals = "CALL" in following.opname  # unlike `vars(self)`
        elif (instruction.opname, instruction.argval) == ("LOAD_ATTR", "f_locals"):
            has_locals = following.opname.startswith("STORE_")
        if has_locals and "CALL" not in following.opname:
            if following.opname not in _ONLY_READS:
                return True
            has_locals = False
    return False


def resizes_a_local(code: CodeType) -> bool:
    """Whether the code has a statement `x.resize(...)` that a snapshot would break.

    NumPy refuses to resize an array that others refer to. On Python 3.10 every hook event takes a
    snapshot that refers to `x`, so the hooks have to go as soon as such a function starts.
    """
    if not ALWAYS_SNAPSHOTS or "resize" not in code.co_names:
        return False
    in_resize = False
    for instruction, following in pairwise(dis.get_instructions(code)):
        if (
            instruction.starts_line
            and instruction.opname == "LOAD_FAST"
            and following.argval == "resize"
        ):
            in_resize = True
        elif instruction.opname.startswith(("STORE_", "RETURN_")):
            in_resize = False
        elif instruction.opname == "POP_TOP" and in_resize:
            return True
    return False


def local_values(frame: FrameType, names: Iterable[str]) -> dict[str, Any]:
    """Return those of a function's variables that have one of these names."""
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
    """Empty the frame's snapshot, so that it keeps no variable alive.

    On Python 3.10, never call this from a hook: it would clear the variables themselves.
    """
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
