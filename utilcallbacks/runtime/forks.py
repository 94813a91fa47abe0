"""Takes the monitor out of a forked child, such as a loader's worker.

The run never ends there, so the patches that the child inherits would otherwise stay for good.
"""

import os
import warnings
from collections.abc import Callable

_PACKAGE = __name__.partition(".")[0]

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
    # A filter whose pattern is an object of ours only listens to torch's warnings.
    filters: list[tuple[object, ...]] = warnings.filters  # type: ignore[assignment]
    filters[:] = [f for f in filters if type(f[1]).__module__.partition(".")[0] != _PACKAGE]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
