"""Takes the monitor out of a forked child, such as a loader's worker.

The run never ends there, so the patches that the child inherits would otherwise stay for good.
"""

import os
from collections.abc import Callable

_pending: dict[object, Callable[[], None]] = {}
# These keep the parent's objects alive in the child, where freeing a device event would crash.
_done: list[Callable[[], None]] = []


def undo_in_child(undo: Callable[[], None]) -> Callable[[], object]:
    """Call `undo` in each child that is forked until the result is called.

    It must take no lock: the thread that held it at the fork does not exist in the child.
    """
    key = object()
    _pending[key] = undo
    return lambda: _pending.pop(key, None)


def _after_fork() -> None:
    while _pending:
        _, undo = _pending.popitem()
        _done.append(undo)
        undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
