"""What an adapter puts around a part of its framework's loop, to have it timed."""

from collections.abc import Callable, Mapping
from threading import get_ident
from typing import Any

from ..records.base import Mode
from .clock import Clock, Phase


class Timed:
    """A reusable context. On any thread but the training thread it does nothing."""

    __slots__ = ("_clock", "_phases")

    def __init__(self, clock: Clock, phases: Mapping[Mode, Phase]) -> None:
        self._clock, self._phases = clock, phases

    def __enter__(self) -> None:
        clock = self._clock
        if get_ident() == clock.thread:
            phase = self._phases[clock.mode]
            clock.stack.append(phase)
            clock.switch(phase)

    def __exit__(self, kind: object = None, error: object = None, trace: object = None) -> None:
        clock = self._clock
        stack = clock.stack
        if get_ident() == clock.thread and len(stack) > 1:
            stack.pop()
            clock.switch(stack[-1])

    def around(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For `Patches.wrap`."""
        with self:
            return original(*args, **kwargs)
