"""A small Lightning model with one layer under test, for the op scenarios."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.integration import kit_lightning
from tests.integration.kit import untimed, whole

BATCH = 32
WIDTH = 64
CLASSES = 4
OP_CODES = ("cpu-op", "cpu-tensor", "host-transfer", "host-sync")


class Net(pl.LightningModule):
    """`head` takes and gives a BATCH x WIDTH tensor."""

    def __init__(self, head=None):
        super().__init__()
        self.body = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Identity() if head is None else head
        self.out = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        return self.out(self.head(self.body(x)))

    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Head(nn.Module):
    """Runs `function(self, h)`. Keywords become plain attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, h):
        return self.function(self, h)


def loader(steps):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(steps * BATCH, WIDTH, generator=generator)
    y = torch.randint(CLASSES, (steps * BATCH,), generator=generator)
    return DataLoader(TensorDataset(x, y), batch_size=BATCH)


def fit(model, steps=10, validation=0, callbacks=(), **options):
    """Train, and return the monitor's report."""
    loaders = loader(steps), loader(validation) if validation else None
    return kit_lightning.fit(model, *loaders, callbacks=callbacks, **options)


def fit_unwatched(model, steps=10, validation=0, callbacks=(), **options):
    """The same fit with no monitor."""
    trainer = kit_lightning.trainer(callbacks, limit_val_batches=validation, **options)
    trainer.fit(model, loader(steps), loader(validation) if validation else None)


def is_traced():
    """Whether the monitor is looking at the step that calls this."""
    return torch.autograd._profiler_enabled()


def op_findings(report):
    """The findings that a traced step gives."""
    return [finding for finding in untimed(whole(report)) if finding.code in OP_CODES]


def only(report):
    """The one op finding."""
    (finding,) = op_findings(report)
    return finding


def ops_on_gpu(report):
    return report.epochs[-1].metrics["gpu/ops_on_gpu_pct"]
