"""A small Lightning fit whose GPU time is known."""

import time

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, Dataset

from tests.integration.kit import whole
from tools.device import gpu
from utilcallbacks.lightning import GPUMonitor

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class Net(pl.LightningModule):
    """Each step queues `gpu_s` of GPU time, then calls `after(self, loss)`."""

    def __init__(self, gpu_s=0.02, after=None):
        super().__init__()
        self.gpu_s, self.after = gpu_s, after
        self.body = torch.nn.Linear(16, 16)
        self.head = torch.nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, index):
        loss = self(batch).square().mean()
        gpu.launch(self.gpu_s)
        if self.after:
            self.after(self, loss)
        return loss

    def validation_step(self, batch, index):
        gpu.launch(self.gpu_s)
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


class Batches(Dataset):
    """Each item is a whole batch, and takes `seconds` to make."""

    def __init__(self, count, seconds=0.0, work=None):
        self.count, self.seconds, self.work = count, seconds, work

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.seconds:
            (self.work or time.sleep)(self.seconds)
        return torch.full((8, 16), index / self.count)


def loader(steps, seconds=0.0, work=None, **options):
    return DataLoader(Batches(steps, seconds, work), batch_size=None, **options)


def trainer(callbacks, epochs=1, **options):
    options = QUIET | {"limit_val_batches": 0} | gpu.trainer_kwargs() | options
    return pl.Trainer(max_epochs=epochs, callbacks=list(callbacks), **options)


def fit(model=None, train=10, validation=None, monitor=None, callbacks=(), **options):
    """Train and return the report. `train` and `validation` are loaders, or numbers of steps."""
    monitor = monitor or GPUMonitor()
    loaders = [loader(data) if isinstance(data, int) else data for data in (train, validation)]
    if validation is not None:
        options.setdefault("limit_val_batches", 1.0)
    trainer([*callbacks, monitor], **options).fit(model or Net(), *loaders)
    return whole(monitor.report)
