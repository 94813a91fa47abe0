"""Scenarios about time that hold for Keras on each backend with a GPU. A bed imports them."""

import gc
import time

import keras

from tests.integration.kit import find, warnings
from tests.integration.kit_keras import BATCH, Batches, arrays, fit, model
from tests.integration.kit_time import blamed, needs_two_cores, printed, said, silent
from utilcallbacks.keras import GPUMonitor

GPU_S = 0.05  # well above Keras's own time in a step


class SlowCheckpoint(keras.callbacks.ModelCheckpoint):
    def __init__(self, folder, seconds, **options):
        super().__init__(folder / "model.weights.h5", save_weights_only=True, **options)
        self.seconds = seconds

    def _save_model(self, *args, **kwargs):
        super()._save_model(*args, **kwargs)
        time.sleep(self.seconds)


class Plots(keras.callbacks.Callback):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def on_train_batch_end(self, batch, logs=None):
        time.sleep(self.seconds)


@needs_two_cores
def test_a_pydataset_with_no_workers(caplog):
    finding = blamed(fit(model(GPU_S), Batches(32, 0.1)), "input-bound/no-workers")
    assert "workers=" in finding.advice
    assert 0.35 < finding.cost < 0.75  # on TensorFlow, Keras makes a batch during the step
    assert printed(caplog) == ["input-bound", "epoch", "verdict"]
    silent(fit(model(GPU_S), Batches(25, 0.1, workers=4)))


@needs_two_cores
def test_a_generator():
    def batches():
        while True:
            time.sleep(0.12)
            yield arrays(1)

    report = fit(model(GPU_S), batches(), steps_per_epoch=16, shuffle=False)
    assert "PyDataset" in blamed(report, "input-bound/no-workers").advice


def test_a_pydatasets_own_epoch_end_is_named():
    class Reshuffled(Batches):
        def on_epoch_end(self):
            time.sleep(0.3)

    report = fit(model(GPU_S), Reshuffled(6), epochs=4)
    assert blamed(report, "epoch-start-stall").source == "time.sleep(0.3)"


def test_a_callback_with_a_batch_end_hook():
    report = fit(model(GPU_S), 18, callbacks=[Plots(0.06)])
    assert "Plots.on_train_batch_end" in blamed(report, "loop-overhead/callback").message
    silent(fit(model(GPU_S), 25, callbacks=[Plots(0)]))


def test_a_checkpoint_after_each_short_epoch(tmp_path):
    report = fit(model(GPU_S), 6, epochs=4, callbacks=[SlowCheckpoint(tmp_path, 0.2)])
    finding = blamed(report, "loop-overhead/checkpoint")
    assert "SlowCheckpoint" in finding.message
    assert "less often" in finding.advice


def test_a_collection_after_each_short_epoch():
    collect = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, **__: gc.collect())
    gc.collect()  # earlier tests' graphs take seconds to free
    report = fit(model(GPU_S), 4, epochs=5, callbacks=[collect])
    assert warnings(report)[0] == "loop-overhead/garbage-collection"
    assert "loop-overhead/callback" not in warnings(report)


def test_validation_that_takes_most_of_the_run():
    report = fit(model(GPU_S), 4, epochs=3, validation_data=arrays(30))
    assert "validation_freq" in find(report, "loop-overhead/validation").advice
    assert report.verdict.bottleneck == "loop-overhead"
    silent(fit(model(GPU_S), 15, epochs=2, validation_data=arrays(3)))


def test_two_small_layers_at_a_batch_of_one():
    model(0)  # on TensorFlow this sets the time of a matrix product
    net = keras.Sequential([keras.Input((16,)), *(keras.layers.Dense(n) for n in (24, 24, 4))])
    net.compile("sgd", "mse", jit_compile=False)
    deadline = []

    def stop(batch, logs=None):
        deadline.extend([time.perf_counter() + 1.6] * (batch == 3))
        net.stop_training = bool(deadline) and time.perf_counter() > deadline[0]

    monitor, timer = GPUMonitor(), keras.callbacks.LambdaCallback(on_train_batch_begin=stop)
    net.fit(*arrays(20_000 // BATCH), batch_size=1, verbose=0, callbacks=[timer, monitor])
    finding = blamed(monitor.report, "small-steps")
    assert "more work" in finding.advice
    assert "the CPU may be faster" in finding.advice
    assert "workers" not in said(finding)
