"""What an adapter puts around a part of its framework's loop, to have it timed."""

import threading
from collections.abc import Callable
from typing import Any

from .clock import TIMING, Clock, Phase
from .guard import Guard


class Timed:
    """A reusable context. On any thread but the training thread it does nothing."""

    __slots__ = ("_clock", "_phase", "_run")

    def __init__(self, clock: Clock, guard: Guard, phase: Callable[[], Phase]) -> None:
        self._clock, self._run, self._phase = clock, guard.run, phase

    def __enter__(self) -> None:
        if threading.get_ident() == self._clock.thread:
            self._run(TIMING, self._clock.push, self._phase())

    def __exit__(self, *error: object) -> None:
        if threading.get_ident() == self._clock.thread:
            self._run(TIMING, self._clock.pop)

    def around(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For `Patches.wrap`."""
        with self:
            return original(*args, **kwargs)
