"""The one place where the monitor's own failures are caught."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..records.events import Degraded
from .interrupts import from_signal_handler

_Result = TypeVar("_Result")


class Guard:
    """Runs each part of the monitor. A part that raises is reported once and never run again.

    What a signal handler raises meanwhile is the user's, and passes through.
    """

    def __init__(self) -> None:
        self.on_failure: Callable[[Degraded], None] = lambda failure: None
        self.off: set[str] = set()

    def run(self, part: str, function: Callable[..., _Result], *args: Any) -> _Result | None:
        if part in self.off:
            return None
        try:
            return function(*args)
        except Exception as error:
            if from_signal_handler(error):
                raise
            self.fail(part, error)
            return None

    def always(self, part: str, function: Callable[..., object], *args: Any) -> None:
        """For clean-up, which has to be tried even if its part is off."""
        try:
            function(*args)
        except Exception as error:
            if from_signal_handler(error):
                raise
            self.fail(part, error)

    def fail(self, part: str, error: Exception) -> None:
        if part not in self.off:
            self.off.add(part)
            failure = Degraded(part, f"{type(error).__name__}: {error}"[:300])
            self.run("failure reports", self.on_failure, failure)
