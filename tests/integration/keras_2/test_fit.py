"""The same callback, through the same import, on Keras 2."""

import csv
import gc
import math
import sys
import time
import weakref

import pytest
import tensorflow as tf
import tf_keras as keras

from tests.integration.keras_2.keras_2_kit import BATCH, WIDTH, arrays, fit, model
from tests.integration.kit import CORE_METRICS, find, run_script, warnings, whole
from tests.integration.machines import assert_not_used
from tests.integration.trackers import board_values
from tools.simgpu import tf_device
from utilcallbacks.keras import GPUMonitor


def test_the_log_and_the_metrics(tmp_path, caplog, capsys):
    tf_device.set_matmul_seconds(0.005)
    net = model()
    monitor = GPUMonitor()
    path = tmp_path / "log.csv"
    callbacks = [keras.callbacks.CSVLogger(path), monitor]
    history = net.fit(*arrays(20), epochs=3, validation_split=0.2, callbacks=callbacks).history
    report = monitor.report
    assert not warnings(report) and report.verdict.ran_on == "gpu"
    for text in ("training on GPU:0", "epoch 2 | GPU", "verdict: ran on the GPU"):
        assert caplog.text.count(text) == 1
    assert "gpu/" not in capsys.readouterr().out  # the progress bar stays as it was
    with path.open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 3 and rows[0].keys() >= CORE_METRICS
    assert history["gpu/weights_on_gpu_pct"] == history["gpu/ops_on_gpu_pct"] == [100] * 3
    last = report.epochs[-1].metrics
    assert history["gpu/step_ms"][-1] == float(rows[-1]["gpu/step_ms"]) == last["gpu/step_ms"]
    assert last["gpu/step_ms"] > 15 and last["gpu/mem_peak_mib"] > 0
    assert last["gpu/input_wait_pct"] is None and math.isnan(history["gpu/input_wait_pct"][-1])


def test_steps_per_execution_counts_batches():
    tf_device.set_matmul_seconds(0.005)
    report = fit(model(steps_per_execution=8), arrays(40), epochs=2)
    assert 15 < report.epochs[-1].metrics["gpu/step_ms"] < 100


def test_a_model_on_the_cpu():
    with tf.device("CPU"):
        assert_not_used(fit(model()).to_dict(), "not-selected")


class Slow(keras.utils.Sequence):
    def __init__(self, seconds):
        self.seconds = seconds
        self.batch = arrays(1)

    def __len__(self):
        return 25

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.batch


def mapped(seconds):
    def load(x, y):
        slow = tf.numpy_function(lambda a: time.sleep(seconds) or a, [x], x.dtype)
        return tf.ensure_shape(slow, (BATCH, WIDTH)), y

    return tf.data.Dataset.from_tensors(arrays(1)).repeat(25).map(load).prefetch(2)


@pytest.mark.parametrize("source", [Slow, mapped])
def test_slow_input_is_inferred_from_idle_time(source):
    tf_device.set_matmul_seconds(0.003)
    report = fit(model(), source(0.08), epochs=2)
    finding = find(report, "input-bound")
    assert warnings(report)[0].startswith("input-bound") and finding.cost > 0.4
    assert finding.file == __file__ and "inferred" in finding.message
    assert ("to fit" if source is Slow else "TensorFlow ops") in finding.advice


@pytest.mark.parametrize("source", [Slow, mapped])
def test_input_that_keeps_up(source):
    tf_device.set_matmul_seconds(0.012)
    assert not warnings(fit(model(), source(0.002), epochs=2))


class Raises(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch:
            raise KeyError("mine")


def test_an_exception_in_a_callback_then_a_second_fit():
    net = model()
    monitor = GPUMonitor()
    with pytest.raises(KeyError, match="mine"):
        fit(net, monitor=monitor, callbacks=[Raises()], epochs=3)
    assert "KeyError" in monitor.report.verdict.summary and len(monitor.report.epochs) == 1
    assert net.train_function is net.train_tf_function and "save" not in vars(net)
    report = fit(net, monitor=monitor, epochs=4, initial_epoch=2)
    assert [epoch.epoch for epoch in report.epochs] == [2, 3]
    assert report.epochs[-1].metrics["gpu/ops_on_gpu_pct"] == 100


def test_an_exception_in_a_step():
    net = model(lambda h: tf.debugging.check_numerics(h, "mine"))
    monitor = GPUMonitor()
    x, y = arrays()
    x[-1] = math.nan
    with pytest.raises(tf.errors.InvalidArgumentError, match="mine"):
        fit(net, (x, y), monitor, shuffle=False)
    assert "InvalidArgumentError" in monitor.report.verdict.summary
    assert net.train_function is net.train_tf_function


def test_data_of_unknown_length():
    data = tf.data.Dataset.from_tensors(arrays(1)).repeat(5).filter(lambda x, y: True)
    report = fit(model(), data, validation_data=data, epochs=2)
    assert len(report.epochs) == 2 and "Stopped" not in report.verdict.summary


@pytest.mark.parametrize("name", ["saved_model", "model.keras", "model.h5"])
def test_a_checkpoint_has_nothing_of_the_monitor(name, tmp_path):
    net = model()
    path = str(tmp_path / name)
    report = fit(net, callbacks=[keras.callbacks.ModelCheckpoint(path)], epochs=2)
    assert report.epochs[-1].metrics["gpu/step_ms"] is not None
    assert net.train_function is net.train_tf_function
    assert (keras.models.load_model(path).get_weights()[0] == net.get_weights()[0]).all()


def test_the_model_can_be_collected():
    net = model()
    monitor = GPUMonitor()
    fit(net, monitor=monitor)
    alive = weakref.ref(net)
    del net
    gc.collect()
    assert alive() is None and monitor.report


@pytest.mark.slow
@pytest.mark.parametrize("legacy", ["from tensorflow import keras", "import tf_keras as keras"])
def test_the_monitor_is_imported_first(legacy, tmp_path):
    source = f"""
        import sys
        sys.path += {sys.path!r}
        from utilcallbacks.keras import GPUMonitor
        {legacy}

        net = keras.Sequential([keras.layers.Dense(1)])
        monitor = GPUMonitor()
        net.compile("sgd", "mse")
        net.fit([[1.0]] * 8, [1.0] * 8, callbacks=[monitor])
        assert type(net).__module__.startswith("tf_keras")
        assert [f.code for f in monitor.report.findings] == ["gpu-not-used"], monitor.report
        """
    done = run_script(tmp_path, source, TF_USE_LEGACY_KERAS="1", CUDA_VISIBLE_DEVICES="-1")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("task", ["evaluate", "predict"])
def test_a_pass_outside_a_fit(task):
    monitor = GPUMonitor()
    data = arrays(6)[: 2 if task == "evaluate" else 1]
    getattr(model(), task)(*data, batch_size=BATCH, callbacks=[monitor])
    report = whole(monitor.report)
    assert (report.task, report.outcome, report.verdict.ran_on) == (task, "finished", "gpu")
    assert report.epochs[0].metrics["gpu/ops_on_gpu_pct"] == 100


def test_tensorboard_gets_the_verdict(tmp_path):
    fit(model(), callbacks=[keras.callbacks.TensorBoard(tmp_path, write_graph=False)])
    assert b"verdict: ran on the GPU" in board_values(tmp_path)["utilcallbacks/verdict"][-1][1]
