"""The step at which rows reach a Trainer's loggers, and what its callbacks can monitor."""

import math
import re
from contextlib import suppress

import lightning.pytorch as pl
import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from tests.integration.kit import CORE_METRICS, PEAK_MARK
from tests.integration.kit_lightning import Net, fit, loader, paced
from utilcallbacks.lightning import GPUMonitor

pytestmark = pytest.mark.usefixtures("virtual_time")


class Rows(pl.loggers.Logger):
    name = version = "rows"

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def steps(self, key="gpu/weights_on_gpu_pct"):
        return [step for step, row in self.rows if key in row]


def logs_loss(net, loss):
    paced(net, loss)
    net.log("loss", loss)


def test_interim_rows_and_lines_count_optimizer_steps(caplog):
    rows = Rows()
    options = {"accumulate_grad_batches": 4, "log_every_n_steps": 1, "logger": rows}
    fit(Net(0.05, logs_loss), 100, monitor=GPUMonitor(report_interval=2), **options)
    assert rows.steps() == pytest.approx([10, 20, 24], abs=1)
    assert rows.steps()[-1] == rows.steps("loss")[-1]
    assert list(map(int, re.findall(r"epoch 0, step (\d+)", caplog.text))) == rows.steps()[:-1]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_fit_that_dies_leaves_a_row(error):
    def die(net, loss):
        paced(net, loss)
        if net.global_step == 30:
            raise error

    rows = Rows()
    with suppress(RuntimeError, SystemExit):
        fit(Net(0.05, die), 100, logger=rows)
    assert rows.steps() == [30]
    assert rows.rows[0][1]["gpu/step_ms"] == pytest.approx(50, abs=1)


@pytest.mark.parametrize("every", [10, 50], ids=["logged often", "not yet logged"])
def test_rows_follow_a_step_that_the_user_logs(every):
    def tokens(net, loss):
        logs_loss(net, loss)
        net.log("step", 1000.0 * (net.global_step + 1))

    rows = Rows()
    monitor = GPUMonitor(report_interval=0.9)
    fit(Net(0.05, tokens), 50, monitor=monitor, epochs=2, log_every_n_steps=every, logger=rows)
    assert len(rows.steps()) == 6
    assert set(rows.steps()) <= set(rows.steps("loss"))
    assert rows.steps()[-1] == 100_000


def test_rows_follow_a_step_that_is_logged_at_the_epochs_end():
    class ByEpoch(Net):
        def on_train_epoch_end(self):
            self.log_dict({"step": float(self.current_epoch), "loss": 1.0})

    rows = Rows()
    fit(ByEpoch(), 10, epochs=3, logger=rows)
    assert rows.steps() == rows.steps("loss") == [0, 1, 2]


def test_rows_within_an_epoch_stay_on_the_axis_of_lightnings():
    class ByEpoch(Net):
        def on_train_epoch_end(self):
            self.log("step", float(self.current_epoch))

    rows = Rows()
    monitor = GPUMonitor(report_interval=1.4)
    fit(ByEpoch(0.05, logs_loss), 40, monitor=monitor, epochs=2, log_every_n_steps=5, logger=rows)
    assert rows.steps() == [pytest.approx(30, abs=3), 0, pytest.approx(70, abs=3), 1]


def test_every_callback_sees_the_metrics_after_each_validation():
    class Reader(pl.Callback):
        def on_validation_end(self, trainer, module):
            seen.append({key: float(value) for key, value in trainer.callback_metrics.items()})

    seen = []
    report = fit(Net(0.05, paced), 40, 2, callbacks=[Reader()], val_check_interval=20)
    assert [set(metrics) - {PEAK_MARK} for metrics in seen] == [CORE_METRICS] * 2
    assert seen[0]["gpu/step_ms"] == pytest.approx(50, abs=1)
    assert report.epochs[0].metrics["gpu/step_ms"] == pytest.approx(50, abs=1)


@pytest.mark.parametrize("key", ["gpu/step_ms", "gpu/util_pct", "gpu/ops_on_gpu_pct"])
def test_early_stopping_waits_for_a_first_reading(key):
    stop = EarlyStopping(key, patience=99)
    report = fit(Net(0.02, paced), 20, 1, callbacks=[stop], val_check_interval=1, epochs=2)
    assert len(report.epochs) == 2
    assert math.isfinite(stop.best_score)


@pytest.mark.simulated
def test_early_stopping_waits_for_the_estimate(slow_mig_driver):
    stop = EarlyStopping("gpu/util_estimate_pct", patience=99)
    report = fit(Net(0.03, paced), 10, callbacks=[stop], epochs=15)
    assert "gpu/util_estimate_pct" not in report.epochs[0].metrics
    assert math.isfinite(stop.best_score)


def test_early_stopping_acts_within_an_epoch():
    def slows(net, loss):
        paced(net, loss)
        net.gpu_s = 0.02 if net.global_step < 50 else 0.2

    net = Net(0.02, slows)
    stop = EarlyStopping("gpu/step_ms", patience=99, divergence_threshold=40)
    fit(net, 200, 1, callbacks=[stop], val_check_interval=10)
    assert net.trainer.global_step == 60


def test_a_checkpoint_every_few_steps_can_monitor_a_metric(tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="gpu/step_ms", every_n_train_steps=10)
    fit(Net(0.05, paced), loader(30), callbacks=[saver], enable_checkpointing=True)
    assert float(saver.best_model_score) == pytest.approx(50, abs=1)
