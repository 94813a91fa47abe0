"""Host work of a given length, written as users write it. Lengths are in milliseconds."""

import time
from collections.abc import Callable
from typing import Any


def _repeat(ms: float, piece: Callable[[], object]) -> None:
    end = time.perf_counter() + ms / 1e3
    while time.perf_counter() < end:
        piece()


def sleep(ms: float, data: Any = None) -> None:
    time.sleep(ms / 1e3)


def python(ms: float, data: Any = None) -> None:
    """Runs pure Python, which holds the GIL."""
    end = time.thread_time() + ms / 1e3
    while time.thread_time() < end:
        sum(number * number for number in range(200))


def numpy(ms: float, data: Any) -> None:
    """Copies `data` to the host, and computes on it with NumPy."""
    import numpy as np

    values = np.resize(data.detach().cpu().numpy(), 20_000)
    _repeat(ms, lambda: np.sort(np.sin(values)))


def sklearn(ms: float, data: Any) -> None:
    """Copies `data` to the host, and computes a scikit-learn metric of it."""
    from sklearn.metrics import confusion_matrix

    labels = (data.detach().flatten() > 0).cpu().numpy().repeat(20)
    _repeat(ms, lambda: confusion_matrix(labels, labels[::-1], labels=[False, True]))


def tensors(ms: float, data: Any = None) -> None:
    """Multiplies CPU tensors, on as many threads as torch may use."""
    import torch

    image = torch.rand(400, 400)
    _repeat(ms, lambda: image @ image)


def files(ms: float, data: Any = None) -> None:
    """Reads as from a network file system, which blocks without using the CPU."""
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
