"""Time that goes to Lightning's loop around the steps, in virtual time."""

import io
import time

import lightning.pytorch as pl
import pytest
import torch

from tests.integration.kit_lightning import Net, fit
from tests.integration.kit_time import about, blamed, in_virtual_time, printed, said, silent
from tests.marks import needs
from tools.device import DEVICE

pytestmark = in_virtual_time


class Saved(Net):
    def __init__(self, seconds):
        super().__init__(0.03)
        self.seconds = seconds

    def on_save_checkpoint(self, checkpoint):
        checkpoint["norm"] = self.head.weight.norm().item()
        time.sleep(self.seconds)


class SlowDisk(io.BytesIO):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def flush(self):
        time.sleep(self.seconds)
        self.seconds = 0


def test_a_checkpoint_after_each_short_epoch(tmp_path, caplog):
    saving = {"enable_checkpointing": True, "default_root_dir": tmp_path}
    finding = blamed(fit(Saved(0.2), 10, epochs=5, **saving), "loop-overhead/checkpoint")
    assert finding.cost == about(0.4)
    assert "less often" in finding.advice
    assert not any(words in said(finding) for words in ("stop saving", "disable", "turn off"))
    assert printed(caplog).count("loop-overhead") == 1
    silent(fit(Saved(0), 16, epochs=2, **saving))


def test_saving_inside_the_step():
    def save(net, loss):
        torch.save(net.state_dict(), SlowDisk(0.06))

    finding = blamed(fit(Net(0.02, save), 25), "loop-overhead/checkpoint")
    assert finding.source.startswith("torch.save")


def test_saving_in_a_hook():
    class Saves(Net):
        def on_train_epoch_end(self):
            self.norm = self.head.weight.norm().item()
            torch.save(self.state_dict(), SlowDisk(0.25))

    finding = blamed(fit(Saves(), 10, epochs=4), "loop-overhead/checkpoint")
    assert finding.source.startswith("torch.save")


class Remote(pl.loggers.Logger):
    name = "remote"
    version = 0

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        time.sleep(0.03)


@pytest.mark.parametrize("every", [1, 50])
def test_a_slow_logger(every):
    net = Net(0.03, lambda net, loss: net.log("loss", loss))
    report = fit(net, 30 if every == 1 else 55, logger=Remote(), log_every_n_steps=every)
    if every == 1:
        finding = blamed(report, "loop-overhead/logging")
        assert "Remote" in finding.message
        assert finding.cost == about(0.5)
    else:
        silent(report)


@pytest.mark.slow  # importing TensorBoard takes long
def test_histograms_that_the_step_writes_itself(tmp_path):
    tensorboard = pytest.importorskip("torch.utils.tensorboard")
    values = torch.rand(100).numpy()

    def log(net, loss):
        writer.add_histogram("values", values, net.global_step)

    with tensorboard.SummaryWriter(tmp_path) as writer:
        writer.file_writer.add_summary = lambda *_: time.sleep(0.06)
        finding = blamed(fit(Net(0.02, log), 25), "loop-overhead/logging")
    assert "add_histogram" in finding.source


class Plots(pl.Callback):
    def __init__(self, reads):
        self.reads = reads

    def on_train_batch_end(self, trainer, net, outputs, *_):
        if self.reads:
            self.weights = net.body.weight.detach().cpu()
        time.sleep(0.02)


def test_a_callback_hides_its_own_copy():
    finding = blamed(fit(Net(0.03), 30, callbacks=[Plots(True)]), "loop-overhead/callback")
    assert "Plots.on_train_batch_end" in finding.message
    assert finding.source == "time.sleep(0.02)"
    assert finding.cost == about(0.4)


def test_a_callback_behind_queued_kernels_costs_nothing():
    silent(fit(Net(0.05), 45, callbacks=[Plots(False)]))


def test_validation_counts_though_it_keeps_the_gpu_busy():
    class Validated(Net):
        def on_validation_epoch_end(self):
            self.norm = self.head.weight.norm().item()

    report = fit(Validated(0.1), 4, 16, epochs=3)
    assert blamed(report, "loop-overhead/validation").cost == about(0.8)
    silent(fit(Validated(0.1), 8, 2, epochs=2))


@needs("torch", "2.13", "may have no `empty_cache` for a custom device")
def test_emptying_the_cache_in_each_step():
    def empty(net, loss):
        torch.get_device_module(DEVICE).empty_cache()
        time.sleep(0.012)

    finding = blamed(fit(Net(0.03, empty), 35), "loop-overhead/empty-cache")
    assert "empty_cache()" in finding.source
