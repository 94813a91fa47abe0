"""A small Lightning fit whose GPU time is known."""

import lightning.pytorch as pl
import torch

from tests.integration.kit import whole
from tools.device import gpu
from tools.small_fit import QUIET, Batches, loader, trainer  # noqa: F401
from utilcallbacks.lightning import GPUMonitor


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


def paced(net, loss):
    """An `after` that waits for the GPU, so that the fit does not end ahead of it."""
    loss.item()  # utilcallbacks: ignore


def fit(model=None, train=10, validation=None, monitor=None, callbacks=(), **options):
    """Train and return the report. `train` and `validation` are loaders, or numbers of steps."""
    monitor = monitor or GPUMonitor()
    loaders = [loader(data) if isinstance(data, int) else data for data in (train, validation)]
    if validation is not None:
        options.setdefault("limit_val_batches", 1.0)
    trainer([*callbacks, monitor], **options).fit(model or Net(), *loaders)
    return whole(monitor.report)
