"""A quiet Lightning trainer and a loader of known speed, for tests and benchmarks.

Importing this adds the torch device to the process.
"""

import time
from collections.abc import Callable, Iterable
from typing import Any

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, Dataset
from typing_extensions import override

from tools.device import gpu

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
Work = Callable[[float], object]


class Batches(Dataset):
    """Each item is a whole batch, and takes `seconds` of `work`, by default sleep, to make."""

    def __init__(self, count: int, seconds: float = 0.0, work: Work | None = None) -> None:
        self.count = count
        self.seconds = seconds
        self.work = work

    def __len__(self) -> int:
        return self.count

    @override
    def __getitem__(self, index: int) -> torch.Tensor:
        if self.seconds:
            (self.work or time.sleep)(self.seconds)
        return torch.full((8, 16), index / self.count)


def loader(
    steps: int, seconds: float = 0.0, work: Work | None = None, **options: Any
) -> DataLoader:
    """A loader of `Batches`. The `options` are `DataLoader`'s."""
    return DataLoader(Batches(steps, seconds, work), batch_size=None, **options)


def trainer(callbacks: Iterable[pl.Callback], epochs: int = 1, **options: Any) -> pl.Trainer:
    """A trainer on the device that, unless `options` say so, logs, saves and validates nothing."""
    options = QUIET | {"limit_val_batches": 0} | gpu.trainer_kwargs() | options
    return pl.Trainer(max_epochs=epochs, callbacks=list(callbacks), **options)
