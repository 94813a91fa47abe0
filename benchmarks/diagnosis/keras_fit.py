"""A Keras fit with the faults that a `Setup` names, on torch or on TensorFlow."""

import gc
import itertools
import tempfile
from pathlib import Path

import keras
import numpy as np

from utilcallbacks.keras import GPUMonitor

from . import work
from .keras_data import WIDTH, source

ON_TORCH = keras.backend.backend() == "torch"
if ON_TORCH:
    from .keras_on_torch import drain, fault_layer, gpu_layer
else:
    from .keras_on_tensorflow import drain, fault_layer, gpu_layer


class Score(keras.metrics.Mean):
    def __init__(self, setup):
        super().__init__(name="score")
        self.setup = setup

    def update_state(self, y_true, y_pred, sample_weight=None):
        if y_pred.device.type != "meta":
            work.KINDS[self.setup.host_by](self.setup.host, y_pred)


class Retraced(keras.Sequential):
    """Its step is a `tf.function` of its own, which TensorFlow traces for each new shape."""

    def make_train_function(self, force=False):
        import tensorflow as tf

        step = tf.function(self.train_step)
        self.train_function = lambda batches: step(next(batches))


class Timer(keras.callbacks.Callback):
    def __init__(self, stopwatch, count):
        super().__init__()
        self.stopwatch = stopwatch
        self.count = count

    def on_epoch_begin(self, epoch, logs=None):
        self.stopwatch.epoch_begins()

    def on_train_batch_begin(self, batch, logs=None):
        self.model.stop_training = self.stopwatch.step_begins(self.count)

    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = self.stopwatch.step_s is not None


class RemoteCheckpoint(keras.callbacks.ModelCheckpoint):
    def __init__(self, root, setup):
        every = "epoch" if setup.chore_in == "epoch" else 1
        super().__init__(f"{root}/model.weights.h5", save_weights_only=True, save_freq=every)
        self.ms = setup.chore_ms

    def _save_model(self, *args, **kwargs):
        super()._save_model(*args, **kwargs)
        work.sleep(self.ms)


class EachStep(keras.callbacks.Callback):
    def __init__(self, setup):
        super().__init__()
        self.setup = setup

    def on_train_batch_end(self, batch, logs=None):
        work.sleep(self.setup.chore_ms)


class RemoteLogger(EachStep):
    pass


class EachEpoch(keras.callbacks.Callback):
    def __init__(self, setup):
        super().__init__()
        self.setup = setup

    def on_epoch_end(self, epoch, logs=None):
        work.sleep(self.setup.chore_ms)
        if self.setup.chore == "gc":
            gc.collect()


def chores(setup, root):
    if setup.chore == "checkpoint":
        return [RemoteCheckpoint(root, setup)]
    if setup.chore == "logger":
        return [RemoteLogger(setup)]
    return [(EachStep if setup.chore_in == "batch" else EachEpoch)(setup)] if setup.chore else []


def model(setup):
    varying = setup.slow in ("shapes", "padded")
    layers = [
        keras.Input((None, WIDTH) if varying else (WIDTH,)),
        *([keras.layers.GlobalAveragePooling1D()] if varying else []),
        keras.layers.Dense(WIDTH),
        *(keras.layers.LayerNormalization() for _ in range(setup.layers)),
        keras.layers.Dense(4),
        gpu_layer(setup),
        fault_layer(setup),
    ]
    net = (Retraced if varying else keras.Sequential)(layers)
    net.compile(
        "sgd",
        "mse",
        metrics=[Score(setup)] if setup.host_in == "metric" else None,
        run_eagerly=setup.slow == "eager",
        steps_per_execution=setup.executions,
        jit_compile=False,
    )
    return net


def sequences(setup):
    for length in itertools.count(5):
        padded = length if setup.slow == "shapes" else 256
        yield np.ones((1, padded, WIDTH), "float32"), np.ones((1, 4), "float32")


def fit(setup, folder: Path) -> float:
    """Train with a monitor that writes to `folder`, and return the seconds that a step takes."""
    stopwatch = work.CollectiveTimer(bool(setup.steps), drain)
    data = source(setup, setup.steps or 5000, setup.load)
    if setup.slow in ("shapes", "padded"):
        data = (sequences(setup),)
    validation = source(setup, setup.validation, 0) if setup.validation else None
    with tempfile.TemporaryDirectory() as root:
        callbacks = [Timer(stopwatch, setup.executions), *chores(setup, root)]
        model(setup).fit(
            *data,
            batch_size=setup.batch if len(data) > 1 else None,
            validation_data=validation,
            epochs=10_000,
            shuffle=False,
            verbose=0,
            callbacks=[*callbacks, GPUMonitor(output_dir=folder)],
        )
    return stopwatch.step_s
