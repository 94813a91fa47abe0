"""Measures the step time that the findings are scored against, without using the monitor."""

import time
from collections.abc import Callable

_MIN_SECONDS = 2.0
_MIN_EPOCHS = 3
_WARM_UP_STEPS = 4


class StepTimer:
    """Times the steady part of a fit: whole epochs after the first, or steps after the warm-up.

    `drain` waits for the device. It is called only at the two ends.
    """

    def __init__(self, in_epochs: bool, drain: Callable[[], object]) -> None:
        self._in_epochs = in_epochs
        self._drain = drain
        self._steps = 0
        self._epochs = 0
        self._first_step = 0
        self._started: float | None = None
        self.step_s: float | None = None

    def step_begins(self, count: int = 1) -> bool:
        """Counts `count` steps, and returns whether the fit should stop."""
        if not self._in_epochs:
            self._lap(warm=self._steps >= _WARM_UP_STEPS, enough=True)
        self._steps += count
        return self.step_s is not None and not self._in_epochs

    def epoch_begins(self) -> None:
        """Counts an epoch. The one that ends the timing is the last, and still runs to its end."""
        if self._in_epochs:
            self._lap(warm=self._epochs >= 1, enough=self._epochs >= _MIN_EPOCHS)
        self._epochs += 1

    def _lap(self, warm: bool, enough: bool) -> None:
        """Starts the timing once the fit is `warm`, and ends it once it has run for long enough."""
        if self._started is None:
            if warm:
                self._drain()
                self._started = time.perf_counter()
                self._first_step = self._steps
        elif self.step_s is None and enough and time.perf_counter() - self._started > _MIN_SECONDS:
            self._drain()
            self.step_s = (time.perf_counter() - self._started) / (self._steps - self._first_step)
