"""Findings about time for Keras on TensorFlow."""

import json
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.integration.kit import find, run_script, warnings
from tests.integration.kit_keras import BATCH, arrays, fit, model
from tests.integration.kit_time import blamed, compute, needs_two_cores, said, silent
from tests.integration.kit_time_keras import *  # noqa: F403
from tests.integration.kit_time_keras import GPU_S
from tools.simgpu import tf_device
from utilcallbacks.keras import GPUMonitor


def batches(count):
    return tf.data.Dataset.from_tensor_slices(arrays(count)).batch(BATCH, drop_remainder=True)


def through(work, seconds):
    def prepare(x):
        work(seconds)
        return x

    return lambda x, y: (tf.ensure_shape(tf.py_function(prepare, [x], x.dtype), x.shape), y)


def fail(*args):
    raise AttributeError("moved in this release")


def degraded_wait(**options):
    monitor, data = GPUMonitor(), batches(15).map(through(time.sleep, 0.04))
    model(0.002).fit(data, callbacks=[monitor], verbose=0, **options)
    assert find(monitor.report, "monitor-degraded")
    return monitor.report.epochs[-1].metrics["gpu/input_wait_pct"]


def test_the_wait_for_input_outlives_a_failure_in_another_part(monkeypatch):
    monkeypatch.setattr("utilcallbacks.integrations.keras.loop.validation_iterator", fail)
    assert degraded_wait(epochs=3, validation_data=arrays(1)) > 40


def test_fetches_that_cannot_be_timed_give_no_figure(monkeypatch):
    monkeypatch.setattr("utilcallbacks.integrations.keras.loop.KerasLoop._time_fetches", fail)
    assert degraded_wait() is None


def test_an_iterator_is_left_as_it_was_after_its_epoch():
    class Spy(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            step = self.model.train_function
            self.model.train_function = lambda data: iterators.append(data) or step(data)

        def on_epoch_end(self, epoch, logs=None):
            left.append([name for name, value in vars(iterators[-1]).items() if callable(value)])

    iterators, left = [], []
    fit(model(0.002), batches(5), callbacks=[Spy()], epochs=2)
    assert left == [[], []]


def test_python_in_a_pipeline_that_is_parallel_already():
    data = batches(22).map(through(compute, 0.08), num_parallel_calls=2).prefetch(2)
    finding = blamed(fit(model(0.02), data), "input-bound/python-in-pipeline")
    assert "TensorFlow ops" in finding.advice
    assert "processes" in finding.advice
    assert "parallel" not in said(finding)
    assert "py_function" in finding.source


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_pipeline_that_does_not_run_ahead(prefetch):
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    data = batches(25).map(through(time.sleep, 0.03)).with_options(options)
    report = fit(model(GPU_S), data.prefetch(2) if prefetch else data)
    if prefetch:
        silent(report)
    else:
        assert "prefetch" in blamed(report, "input-bound/no-prefetch").advice


def test_a_shuffle_buffer_after_a_slow_map():
    slow = through(time.sleep, 0.03)
    report = fit(model(GPU_S), batches(10).map(slow).shuffle(10).prefetch(2), epochs=3)
    finding = blamed(report, "epoch-start-stall/shuffle-buffer")
    assert all(words in finding.advice for words in ("before", "cache", "mixes less well"))
    assert "stop shuffling" not in said(finding)
    silent(fit(model(GPU_S), batches(10).map(slow).cache().shuffle(10).prefetch(2), epochs=3))


@pytest.mark.slow  # it imports torch into this bed
@needs_two_cores
def test_a_dataloader_gets_a_dataloaders_advice():
    torch = pytest.importorskip("torch")

    def collate(indices):
        time.sleep(0.12)
        return [torch.from_numpy(part) for part in arrays(1)]

    loader = torch.utils.data.DataLoader(range(16), collate_fn=collate)
    assert "num_workers=" in blamed(fit(model(0.02), loader), "input-bound/no-workers").advice


def test_input_inside_the_graph_is_inferred_from_idle_time():
    data = batches(40).map(through(time.sleep, 0.06)).prefetch(2)
    report = fit(model(0.02, steps_per_execution=4), data)
    assert "inferred" in blamed(report, "input-bound/python-in-pipeline").message
    assert report.epochs[0].metrics["gpu/input_wait_pct"] is None
    silent(fit(model(GPU_S, steps_per_execution=4), batches(32).prefetch(2)))


def test_running_eagerly_takes_the_place_of_small_steps():
    many = [keras.layers.LayerNormalization() for _ in range(5)]
    report = fit(model(0, many, run_eagerly=True), 25)
    assert "run_eagerly=True" in blamed(report, "slow-path/eager").message


def test_recurrent_dropout_on_long_sequences():
    """The simulator has no cuDNN, so the twin is a layer that turns it down by name."""

    def train(steps, **options):
        layer = keras.layers.GRU(8, recurrent_dropout=0.2, name="memory", **options)
        net = keras.Sequential([keras.Input((200, 4)), layer, keras.layers.Dense(4)])
        net.compile("sgd", "mse", jit_compile=False)
        data = tf.data.Dataset.from_tensors((np.ones((2, 200, 4), "f"), np.ones((2, 4), "f")))
        return fit(net, data.repeat(steps))

    report = train(25)
    assert warnings(report) == ["slow-path/no-cudnn-rnn"]
    finding = find(report, "slow-path")
    assert finding.layer == "memory"
    assert "recurrent_dropout=0.2" in finding.message
    assert "changes the model" in finding.advice
    assert "cpu" not in said(finding)
    assert all(finding.code != "slow-path" for finding in train(4, use_cudnn=False).findings)


def sequences():
    for length in range(5, 500):
        yield np.ones((1, length, 4), "f"), np.ones((1, 4), "f")


class Traced(keras.Sequential):
    def make_train_function(self, force=False):
        step = tf.function(self.train_step)
        self.train_function = lambda batches: step(next(batches))


def test_a_step_that_is_traced_again_for_each_length():
    pool = keras.layers.GlobalAveragePooling1D()
    net = Traced([keras.Input((None, 4)), pool, keras.layers.Dense(4)])
    net.compile("sgd", "mse", jit_compile=False)
    report = fit(net, sequences(), steps_per_epoch=20, shuffle=False)
    finding = blamed(report, "recompiling/retrace")
    assert "None" in finding.advice
    assert "bucket" in finding.advice


def test_xla_compiles_for_each_new_length():
    pool = keras.layers.GlobalAveragePooling1D()
    net = keras.Sequential([keras.Input((None, 4)), pool, keras.layers.Dense(4)])
    net.compile("sgd", "mse", jit_compile=True)
    report = fit(net, sequences(), steps_per_epoch=25, shuffle=False)
    assert "bucket" in blamed(report, "recompiling/xla").advice


def test_a_short_last_batch_is_not_recompiling():
    x, y = arrays(12)
    data = tf.data.Dataset.from_tensor_slices((x[:-3], y[:-3])).batch(BATCH)
    silent(fit(model(GPU_S), data, epochs=2))


@needs_two_cores
def test_a_starved_cnn_is_shown_to_run_on_the_gpu():
    def images():
        while True:
            time.sleep(0.08)
            yield np.ones((2, 8, 8, 3), "f"), np.ones((2, 4), "f")

    layers = keras.layers
    net = keras.Sequential(
        [keras.Input((8, 8, 3)), layers.Conv2D(2, 3), layers.Flatten(), layers.Dense(4)]
    )
    net.compile("sgd", "mse", jit_compile=False)
    tf_device.set_matmul_seconds(0.001)
    report = fit(net, images(), steps_per_epoch=22, shuffle=False)
    blamed(report, "input-bound/no-workers")
    assert report.verdict.ran_on == "gpu"
    assert all(word in report.verdict.summary for word in ("weights", "ops", "busy"))
    assert not any(word in str(report) for word in ("cuFFT", "cuDNN"))


@needs_two_cores
def test_a_full_card_that_idles_between_reading_and_saving(tmp_path):
    """The pool is taken once in a process, so this has its own."""
    script = """
        import json, pathlib
        from tools.simgpu import tf_device
        tf_device.install(pool=True)
        from tests.integration.kit_keras import Batches, fit, model
        from tests.integration.kit_time_keras import SlowCheckpoint

        saves = SlowCheckpoint(pathlib.Path("."), 0.05, save_freq=1)
        report = fit(model(0.005), Batches(9, 0.35), callbacks=[saves])
        pathlib.Path("report.json").write_text(json.dumps(report.to_dict()))
    """
    ran = run_script(tmp_path, script)
    assert ran.returncode == 0, ran.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    found = [(f["code"], f["cause"], f["severity"]) for f in report["findings"]]
    assert found == [
        ("input-bound", "no-workers", "warning"),
        ("loop-overhead", "checkpoint", "warning"),
        ("memory-preallocated", None, "info"),
    ]
    assert "Fix the input too" in report["findings"][1]["advice"]
    assert report["epochs"][0]["metrics"]["gpu/idle_pct"] > 40
    assert report["verdict"]["ran_on"] == "gpu"
    assert "CPU" not in report["verdict"]["summary"]
