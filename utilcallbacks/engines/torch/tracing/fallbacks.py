"""Ops that MPS and XPU run on the CPU, which torch says once, in a warning."""

import re
import sys
import warnings
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from ....records.ops import HostWork, Trace
from ....runtime.interrupts import from_signal_handler
from .events import Caller

_FALLBACK = re.compile(r"fall(?:ing)? ?back (?:to run on the|from \w+ to) CPU")
_OPERATOR = re.compile(r"operator '(?:\w+::)?(\w+)")
_NEVER = "(?!)"


class _Listener:
    """A warning filter's pattern that matches nothing, and so changes nothing, but hears all.

    Unlike a replaced `showwarning`, it also hears the warnings that the user has turned off.
    """

    pattern = _NEVER

    def __init__(self, hear: Callable[[str], None]) -> None:
        self.hear: Callable[[str], None] | None = hear

    def match(self, text: object) -> None:
        if self.hear is not None and isinstance(text, str) and _FALLBACK.search(text):
            self.hear(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, (_NEVER,)  # scikit-learn sends the filters to its workers


class Fallbacks:
    """Listens for the whole fit."""

    def __init__(
        self, caller: Callable[[FrameType], Caller], heard: Sequence[HostWork] = ()
    ) -> None:
        self.ops = {work.op for work in heard if work.op}
        self._caller = caller
        self._heard = list(heard)
        self._error: Exception | None = None
        self._listener = _Listener(self._hear)
        self._filter = ("default", self._listener, Warning, None, 0)
        self._lists: list[Any] = []  # `catch_warnings` swaps the list of filters
        self._listen()

    def take(self) -> list[Trace]:
        """What was announced since the last call."""
        if self._error is not None:
            error, self._error = self._error, None
            raise error
        self._listen()
        heard, self._heard = self._heard, []
        return [Trace("train", work=tuple(heard), static=True)] if heard else []

    def close(self) -> None:
        self._listener.hear = None
        for filters in (*self._lists, warnings.filters):
            self._leave(filters)

    def _listen(self) -> None:
        """Stay first in line, ahead of filters that were added since."""
        filters: Any = warnings.filters
        if self._listener.hear is None or (filters and filters[0] is self._filter):
            return
        self._leave(filters)
        filters.insert(0, self._filter)
        if not any(filters is known for known in self._lists):
            self._lists = [*self._lists[:1], filters]

    def _leave(self, filters: Any) -> None:
        if self._filter in filters:
            filters.remove(self._filter)

    def _hear(self, text: str) -> None:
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
        self._heard.append(
            HostWork("cpu-op", "no-gpu-kernel", op, caller.site, layer=caller.layer, from_gpu=True)
        )
