"""Where the metrics go, and how the log sits beside progress bars."""

import csv
import io
import logging
import re
import sys
from types import ModuleType

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.integration.forks import run_forked
from tests.integration.kit import CORE_METRICS, PEAK_MARK, TIMED_CODES, whole
from tests.integration.kit_lightning import QUIET, Net, fit, loader
from tools.device import gpu
from utilcallbacks.lightning import GPUMonitor


class Logging(Net):
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss


class Reader(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_train_epoch_end(self, trainer, module):
        self.seen.append({k: float(v) for k, v in trainer.callback_metrics.items() if "/" in k})


@pytest.mark.usefixtures("virtual_time")
def test_loggers_callbacks_and_the_report_agree(tmp_path, monkeypatch):
    # TensorBoard's own switch for working without TensorFlow, which it would otherwise import.
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", ModuleType("notf"))
    table, board, earlier = CSVLogger(tmp_path, "csv"), TensorBoardLogger(tmp_path, "tb"), Reader()
    report = fit(Logging(), loader(25, 0.02), callbacks=[earlier], epochs=2, logger=[table, board])
    expected = [epoch.metrics for epoch in report.epochs]
    assert earlier.seen == expected
    with open(f"{table.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    ours = [row for row in rows if row["gpu/util_pct"]]
    assert [{key: float(row[key]) for key in expected[0]} for row in ours] == expected
    assert [(r["epoch"], r["step"]) for r in ours] == [
        (r["epoch"], r["step"]) for r in rows if r["loss"]
    ]
    scalars = EventAccumulator(board.log_dir).Reload().Scalars("gpu/step_ms")
    assert [s.value for s in scalars] == pytest.approx([e["gpu/step_ms"] for e in expected])


def test_metrics_none_keeps_them_in_the_report_alone():
    reader = Reader()
    report = fit(Net(0), monitor=GPUMonitor(metrics="none"), callbacks=[reader])
    assert reader.seen == [{}]
    assert set(report.epochs[0].metrics) - {PEAK_MARK} == CORE_METRICS


def test_early_stopping_can_watch_a_metric():
    stop = EarlyStopping("gpu/weights_on_gpu_pct", patience=1, check_on_train_epoch_end=True)
    report = fit(Net(0), callbacks=[stop], epochs=9)
    assert ([epoch.epoch for epoch in report.epochs], report.outcome) == ([0, 1], "finished")


def test_the_other_import_name():
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(16, 1)

        def training_step(self, batch, index):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    monitor, options = GPUMonitor(), QUIET | gpu.trainer_kwargs("pytorch_lightning")
    trainer = pytorch_lightning.Trainer(max_epochs=1, callbacks=[monitor], **options)
    trainer.fit(Old(), loader(5))
    assert whole(monitor.report).verdict.ran_on == "gpu"
    assert trainer.callback_metrics["gpu/ops_on_gpu_pct"] == 100


@pytest.mark.simulated
def test_the_other_import_name_may_come_second(tmp_path):
    source = """
        import sys, lightning
        from utilcallbacks.lightning import GPUMonitor
        assert "pytorch_lightning" not in sys.modules
        import pytorch_lightning
        for package in (lightning, pytorch_lightning):
            package.Trainer(callbacks=[GPUMonitor()], logger=False)
            assert isinstance(GPUMonitor(), package.Callback)
    """
    done = run_forked(tmp_path, source)
    assert done.returncode == 0, done.stderr


def test_a_subclass_keeps_its_step_hooks():
    class Counting(GPUMonitor):
        steps = 0

        def on_train_batch_end(self, *args):
            self.steps += 1

    monitor = Counting()
    fit(Net(0), 7, monitor=monitor)
    assert monitor.steps == 7


@pytest.mark.usefixtures("virtual_time")
def test_a_profiler_of_the_users_still_gets_every_action(tmp_path):
    profiler = pl.profilers.SimpleProfiler(tmp_path, "profile")
    report = fit(Net(0.005), loader(30, 0.04), profiler=profiler)
    assert len(profiler.recorded_durations["run_training_batch"]) == 30
    assert report.verdict.bottleneck == "input-bound"


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_each_line_starts_on_a_clear_line(bar, monkeypatch):
    screen = Terminal()
    for stream in ("sys.stdout", "sys.stderr"):
        monkeypatch.setattr(stream, screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(logging.getLogger("utilcallbacks"), "propagate", False)
    monitor = GPUMonitor(ignore=[*TIMED_CODES, "host-sync"])
    fit(Net(0), monitor=monitor, callbacks=[bar()], epochs=2, enable_progress_bar=True)
    before = re.findall(r"([^\r\n]*)utilcallbacks: ", screen.getvalue())
    assert len(before) == 4
    assert not any(re.sub(r"\x1b\[[\d;?]*\w", "", text).strip() for text in before)
