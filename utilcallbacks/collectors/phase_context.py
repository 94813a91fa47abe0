"""What an adapter puts around a part of its framework's loop, to have it timed."""

from collections.abc import Callable, Mapping
from threading import get_ident
from typing import Any

from ..records.base import Mode
from .phases import Phase, PhaseTimer


class PhaseContext:
    """A reusable context. On any thread but the training thread it does nothing."""

    __slots__ = ("_phases", "_timer")

    def __init__(self, timer: PhaseTimer, phases: Mapping[Mode, Phase]) -> None:
        self._timer = timer
        self._phases = phases

    def __enter__(self) -> None:
        timer = self._timer
        if get_ident() == timer.thread:
            phase = self._phases[timer.mode]
            timer.stack.append(phase)
            timer.switch(phase)

    def __exit__(self, kind: object = None, error: object = None, trace: object = None) -> None:
        timer = self._timer
        stack = timer.stack
        if get_ident() == timer.thread and len(stack) > 1:
            stack.pop()
            timer.switch(stack[-1])

    def around(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For `Patches.wrap`."""
        with self:
            return original(*args, **kwargs)
