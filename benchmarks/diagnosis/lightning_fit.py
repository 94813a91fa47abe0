"""A Lightning fit with the faults that a `Setup` names."""

import contextlib
import gc
import io
import logging
import tempfile
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import torch
import torchmetrics
from lightning.pytorch.plugins.io import TorchCheckpointIO

from tools.device import DEVICE, gpu, restore
from utilcallbacks.lightning import GPUMonitor

from . import work
from .timer import StepTimer
from .torch_parts import WIDTH, SlowDisk, loader, place

drain = torch.get_device_module(DEVICE).synchronize


class Score(torchmetrics.Metric):
    """A metric that runs the setup's host code."""

    def __init__(self, setup):
        super().__init__()
        self.setup = setup

    def update(self, outputs):
        work.KINDS[self.setup.host_by](self.setup.host, outputs)

    def compute(self):
        return 0


class Net(pl.LightningModule):
    """A tiny model whose hooks hold the setup's GPU work and its faults."""

    def __init__(self, setup):
        super().__init__()
        self.config = setup
        self.body = torch.nn.Linear(WIDTH, WIDTH)
        self.more = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(setup.layers)))
        self.head = torch.nn.Linear(WIDTH, 1)
        self.score = Score(setup)
        self.placed = place(setup)
        self.pool = torch.compile(lambda h: h.tanh().mean(), backend="eager", dynamic=False)

    def on_fit_start(self):
        if self.config.placed == "layer":
            self.placed.cpu()

    def forward(self, x):
        return self.more(self.body(x))

    def training_step(self, batch, index):
        setup = self.config
        debugging = setup.slow == "anomaly-block"
        with torch.autograd.detect_anomaly() if debugging else contextlib.nullcontext():
            hidden = self(batch[0])
        if setup.slow == "samples":
            loss = torch.stack([self.head(row).square().sum() for row in hidden]).mean()
        else:
            loss = self.head(hidden).square().mean()
        if setup.slow in ("shapes", "padded"):
            loss = loss + self.pool(hidden.repeat(1, 2 + index * (setup.slow == "shapes")))
        if setup.sync == "mask":
            return loss + self.masked(hidden)
        for _ in range(setup.kernels):
            gpu.launch(setup.gpu * (1 - setup.backward) / setup.kernels / 1e3)
        if setup.placed:
            loss = loss + self.placed(hidden)
        self.read(loss, hidden)
        if setup.host_in == "step" or (setup.host_in == "sometimes" and index % 10 == 9):
            self.host_work(hidden)
        if setup.host_in == "metric":
            self.score.update(hidden)
        if setup.chore_in == "step":
            do_chore(self, loss)
        return loss

    def masked(self, hidden):
        """A loss term from three boolean masks, with GPU work before each and host work after."""
        total = 0
        for _ in range(3):
            gpu.launch(self.config.gpu / 3e3)
            total = total + hidden[hidden > 0].sum()
            work.sleep(self.config.host / 3)
        return total / hidden.numel()

    def read(self, loss, hidden):
        """Waits for the GPU in the way that `setup.sync` names."""
        match self.config.sync:
            case "item":
                self.latest = loss.item()
            case "print":
                print(f"loss {loss:.3f}")
            case "tolist":
                self.latest = loss.tolist()
            case "synchronize":
                torch.get_device_module(DEVICE).synchronize()
            case "bar":
                self.log("loss", loss, prog_bar=True)

    def host_work(self, data):
        if self.config.host:
            work.KINDS[self.config.host_by](self.config.host, data)

    def on_after_backward(self):
        if self.config.backward:
            gpu.launch(self.config.gpu * self.config.backward / 1e3)

    def on_train_batch_end(self, outputs, batch, index):
        if self.config.host_in == "hook":
            self.host_work(outputs["loss"])
        if index + 1 == self.config.steps:
            self.epoch_loss = outputs["loss"].item()

    def on_train_epoch_end(self):
        if self.config.chore_in == "hook":
            do_chore(self)

    def validation_step(self, batch, index):
        hidden = self(batch[0])
        gpu.launch(self.config.gpu / 1e3)
        if self.config.host_in == "validation":
            self.host_work(hidden)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def do_chore(net, loss=None):
    """Does `setup.chore` once."""
    setup = net.config
    match setup.chore:
        case "callback":
            work.sleep(setup.chore_ms)
        case "save":
            torch.save(net.state_dict(), SlowDisk(setup.chore_ms))
        case "logger":
            net.log("loss", loss)
        case "gc":
            gc.collect()
        case "empty-cache":
            torch.get_device_module(DEVICE).empty_cache()


class EachStep(pl.Callback):
    """Does the chore after each step."""

    def on_train_batch_end(self, trainer, net, *_):
        do_chore(net)


class EachEpoch(pl.Callback):
    """Does the chore after each epoch."""

    def on_train_epoch_end(self, trainer, net):
        do_chore(net)


class RemoteLogger(pl.loggers.Logger):
    """A logger that takes `ms` for each write."""

    name = "remote"
    version = 0

    def __init__(self, ms):
        super().__init__()
        self.ms = ms

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        work.sleep(self.ms)


class RemoteCheckpoints(TorchCheckpointIO):
    """Saves checkpoints as if to a slow disk."""

    def __init__(self, ms):
        self.ms = ms

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, path)
        work.sleep(self.ms)


class Timer(pl.Callback):
    """Feeds the `StepTimer`, and stops the fit once it has a step time."""

    def __init__(self, timer):
        self.timer = timer

    def on_train_epoch_start(self, trainer, net):
        self.timer.epoch_begins()

    def on_train_batch_start(self, trainer, *_):
        trainer.should_stop = self.timer.step_begins()

    def on_train_epoch_end(self, trainer, net):
        trainer.should_stop = self.timer.step_s is not None


def fit(setup, folder: Path) -> float:
    """Trains with a monitor that writes to `folder`, and returns the seconds that a step takes."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch._dynamo.reset()
    torch._dynamo.config.cache_size_limit = 256
    timer = StepTimer(in_epochs=bool(setup.steps), drain=drain)
    callbacks = [Timer(timer), GPUMonitor(output_dir=folder)]
    if setup.chore not in ("", "checkpoint") and setup.chore_in in ("batch", "epoch"):
        callbacks.append(EachStep() if setup.chore_in == "batch" else EachEpoch())
    batches = partial(loader, setup)
    validation = batches(setup.validation, setup.validation_load) if setup.validation else None
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
        trainer = pl.Trainer(
            max_epochs=-1,
            callbacks=callbacks,
            logger=setup.chore == "logger" and RemoteLogger(setup.chore_ms),
            log_every_n_steps=1,
            plugins=[RemoteCheckpoints(setup.chore_ms)],
            enable_checkpointing=setup.chore == "checkpoint",
            enable_progress_bar=setup.sync == "bar",
            enable_model_summary=False,
            detect_anomaly=setup.slow == "anomaly",
            num_sanity_val_steps=0,
            limit_val_batches=setup.validation,
            default_root_dir=root,
            **gpu.trainer_kwargs(),
        )
        trainer.fit(Net(setup), batches(setup.steps or 100_000, setup.load), validation)
    restore()
    return timer.step_s
