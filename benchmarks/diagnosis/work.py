"""Host work of a given length, written as users write it, and the stopwatch that is the truth."""

import time
from collections.abc import Callable
from typing import Any

RUN_S = 2.0
LEAST_EPOCHS = 3
_WARM_UP_STEPS = 4


def _repeat(ms: float, piece: Callable[[], object]) -> None:
    end = time.perf_counter() + ms / 1e3
    while time.perf_counter() < end:
        piece()


def sleep(ms: float, data: Any = None) -> None:
    time.sleep(ms / 1e3)


def python(ms: float, data: Any = None) -> None:
    end = time.thread_time() + ms / 1e3
    while time.thread_time() < end:
        sum(number * number for number in range(200))


def numpy(ms: float, data: Any) -> None:
    import numpy as np

    values = np.resize(data.detach().cpu().numpy(), 20_000)
    _repeat(ms, lambda: np.sort(np.sin(values)))


def sklearn(ms: float, data: Any) -> None:
    from sklearn.metrics import confusion_matrix

    labels = (data.detach().flatten() > 0).cpu().numpy().repeat(20)
    _repeat(ms, lambda: confusion_matrix(labels, labels[::-1], labels=[False, True]))


def tensors(ms: float, data: Any = None) -> None:
    import torch

    image = torch.rand(400, 400)
    _repeat(ms, lambda: image @ image)


def files(ms: float, data: Any = None) -> None:
    """A network file system, on which a read blocks without using the CPU."""
    import sys
    from pathlib import Path

    with Path(sys.executable).open("rb") as file:
        file.read(200_000)
    sleep(ms)


KINDS = {
    "sleep": sleep,
    "python": python,
    "numpy": numpy,
    "sklearn": sklearn,
    "torch": tensors,
    "files": files,
}


class CollectiveTimer:
    """Times the steady part of a fit: whole epochs after the first, or steps after the warm-up.

    `drain` waits for the device. It is called only at the two ends.
    """

    def __init__(self, in_epochs: bool, drain: Callable[[], object]) -> None:
        self._in_epochs = in_epochs
        self._drain = drain
        self._steps = self._epochs = self._first_step = 0
        self._started: float | None = None
        self.step_s: float | None = None

    def step_begins(self, count: int = 1) -> bool:
        """Whether the fit should stop."""
        if not self._in_epochs:
            self._lap(self._steps >= _WARM_UP_STEPS, True)
        self._steps += count
        return self.step_s is not None and not self._in_epochs

    def epoch_begins(self) -> None:
        """The epoch that ends the timing is the last, and runs to its end like the others."""
        if self._in_epochs:
            self._lap(self._epochs >= 1, self._epochs >= LEAST_EPOCHS)
        self._epochs += 1

    def _lap(self, warm: bool, enough: bool) -> None:
        if self._started is None:
            if warm:
                self._drain()
                self._started = time.perf_counter()
                self._first_step = self._steps
        elif self.step_s is None and enough and time.perf_counter() - self._started > RUN_S:
            self._drain()
            self.step_s = (time.perf_counter() - self._started) / (self._steps - self._first_step)
