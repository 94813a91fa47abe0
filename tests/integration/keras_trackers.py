"""What Keras's logging callbacks get: columns, interim rows and text, through the real clients."""

import csv

import keras
import pytest

from tests.integration import trackers
from tests.integration.kit import CORE_METRICS, PEAK_MARK
from tests.integration.kit_keras import arrays, fit, model
from tests.integration.kit_time import in_virtual_time
from tests.integration.kit_time_callbacks import Plots
from utilcallbacks.keras import GPUMonitor

WEIGHTS = "gpu/weights_on_gpu_pct"


class AddsAKey(keras.callbacks.CSVLogger):
    def on_epoch_end(self, epoch, logs=None):
        super().on_epoch_end(epoch, {**logs, "note": 'a;"b"\nc'})


class Dies(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        assert batch < 5


@pytest.mark.parametrize("logger", [keras.callbacks.CSVLogger, AddsAKey])
@pytest.mark.parametrize("every", [None, 1, 2], ids=["no validation", "each epoch", "later"])
def test_a_csv_file_gains_the_metrics_and_no_other_column(tmp_path, logger, every):
    def rows(name, *monitor):
        options = {"validation_data": arrays(1), "validation_freq": every} if every else {}
        callbacks = [logger(tmp_path / name, separator=";"), *monitor]
        keras.utils.set_random_seed(0)
        model().fit(*arrays(2), epochs=2, verbose=0, callbacks=callbacks, **options)
        with open(tmp_path / name, newline="") as file:
            return list(csv.DictReader(file, delimiter=";"))

    monitored = rows("monitored.csv", GPUMonitor())
    for row in monitored:
        row.pop(PEAK_MARK, None)
        assert all(row.pop(key) for key in CORE_METRICS)
    assert monitored == rows("alone.csv")


def test_the_log_counts_epochs_as_the_progress_bar_does(caplog):
    report = fit(epochs=3, initial_epoch=1)
    assert [line[:7] for line in caplog.messages if line.startswith("epoch")] == [
        "epoch 2",
        "epoch 3",
    ]
    assert [epoch.epoch for epoch in report.epochs] == [1, 2]


@in_virtual_time
@pytest.mark.parametrize("update_freq", ["epoch", 7])
def test_tensorboard(tmp_path, update_freq):
    board = keras.callbacks.TensorBoard(tmp_path, write_graph=False, update_freq=update_freq)
    fit(model(0.005), 50, GPUMonitor(report_interval=1), [board, Plots(0.05)])
    stored = trackers.board_values(tmp_path)
    assert [step for step, _ in stored[f"batch_{WEIGHTS}"]] == pytest.approx([20, 40], abs=5)
    assert b"    verdict: ran on the" in stored["utilcallbacks/verdict"][-1][1]
    assert b"WARNING [loop-overhead]" in stored["utilcallbacks/findings"][-1][1]
    assert len(list(tmp_path.rglob("events.out.*"))) == 1
    assert all(writer._closed for writer in board._writers.values())


@trackers.needs_wandb
def test_wandb_after_an_error(tmp_path):
    with trackers.offline_wandb(tmp_path) as run:
        from wandb.integration.keras import WandbMetricsLogger

        with pytest.raises(AssertionError):
            fit(train=8, callbacks=[WandbMetricsLogger(), Dies()])
        stored = trackers.wandb_summary(run)
    assert (stored[f"batch/{WEIGHTS}"], stored["batch/batch_step"]) == (100, 5)
    assert "Stopped by AssertionError" in stored["utilcallbacks/verdict"]
    assert "utilcallbacks/findings" in stored


@trackers.needs_mlflow
def test_mlflow_after_an_error(tmp_path):
    with trackers.local_mlflow(tmp_path) as mlflow, mlflow.start_run() as run:
        from mlflow.keras.callback import MlflowCallback

        with pytest.raises(AssertionError):
            fit(train=8, callbacks=[MlflowCallback(), Dies()])
        stored = mlflow.get_run(run.info.run_id).data
    assert stored.metrics[f"batch_{WEIGHTS}"] == 100
    assert "Stopped by AssertionError" in stored.tags["utilcallbacks/verdict"]
    assert "utilcallbacks/findings" in stored.tags
