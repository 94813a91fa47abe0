"""Catches the ops that MPS and XPU run on the CPU, which torch announces once, in a warning."""

import re
import sys
import warnings
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from ....records.ops import HostWork, Trace
from ....runtime.interrupts import from_signal_handler
from ....runtime.patches import Patches
from .events import Caller

_FALLBACK = re.compile(r"fall(?:ing)? ?back (?:to run on the|from \w+ to) CPU")
_OPERATOR = re.compile(r"operator '(?:\w+::)?(\w+)")
_NEVER = "(?!)"


class _Listener:
    """A warning filter's pattern that sees every warning, but matches and changes none.

    Unlike a replaced `showwarning`, it also sees the warnings that the user has turned off.
    """

    pattern = _NEVER

    def __init__(self, on_fallback: Callable[[str], None]) -> None:
        self.on_fallback: Callable[[str], None] | None = on_fallback

    def match(self, text: object) -> None:
        if self.on_fallback is not None and isinstance(text, str) and _FALLBACK.search(text):
            self.on_fallback(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, (_NEVER,)  # scikit-learn sends the filters to its workers


class Fallbacks:
    """Listens for fallback warnings from its creation until `close`.

    `caller` finds whose code a frame belongs to, and `earlier` holds the fallbacks caught before.
    """

    def __init__(
        self, caller: Callable[[FrameType], Caller], earlier: Sequence[HostWork] = ()
    ) -> None:
        self.ops = {work.op for work in earlier if work.op}
        self._caller = caller
        self._pending = list(earlier)
        self._error: Exception | None = None
        self._listener = _Listener(self._on_fallback)
        self._filter = ("default", self._listener, Warning, None, 0)
        self._lists: list[Any] = []  # `catch_warnings` swaps the list of filters
        self._patches = Patches()
        self._patches.on_undo(self._stop_listening)
        self._listen()

    def take(self) -> list[Trace]:
        """Return what was announced since the last call."""
        if self._error is not None:
            error, self._error = self._error, None
            raise error
        self._listen()
        work, self._pending = self._pending, []
        return [Trace("train", work=tuple(work), static=True)] if work else []

    def close(self) -> None:
        self._patches.undo()

    def _stop_listening(self) -> None:
        self._listener.on_fallback = None
        for filters in (*self._lists, warnings.filters):
            self._remove_from(filters)

    def _listen(self) -> None:
        """Put our filter first, ahead of any that were added since."""
        filters: Any = warnings.filters
        if self._listener.on_fallback is None or (filters and filters[0] is self._filter):
            return
        self._remove_from(filters)
        filters.insert(0, self._filter)
        if not any(filters is known for known in self._lists):
            self._lists = [*self._lists[:1], filters]

    def _remove_from(self, filters: Any) -> None:
        if self._filter in filters:
            filters.remove(self._filter)

    def _on_fallback(self, text: str) -> None:
        """Turn the warning `text` into work, at the line that is running the op."""
        op = found[1].strip("_") if (found := _OPERATOR.search(text)) else None
        if op is not None:
            known = op.removesuffix("_backward") in self.ops  # one cause with its forward op
            self.ops.add(op)
            if known:
                return
        try:
            caller = self._caller(sys._getframe())
        except Exception as error:  # it would surface in the user's op
            if from_signal_handler(error):
                raise
            self._error = error
            return
        self._pending.append(
            HostWork("cpu-op", "no-gpu-kernel", op, caller.site, layer=caller.layer, from_gpu=True)
        )
