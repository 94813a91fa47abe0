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
from .timer import StepTimer

ON_TORCH = keras.backend.backend() == "torch"
if ON_TORCH:
    from .keras_on_torch import drain, fault_layer, gpu_layer
else:
    from .keras_on_tensorflow import drain, fault_layer, gpu_layer


class Score(keras.metrics.Mean):
    """A metric that runs the setup's host code."""

    def __init__(self, setup):
        super().__init__(name="score")
        self.setup = setup

    def update_state(self, y_true, y_pred, sample_weight=None):
        if y_pred.device.type != "meta":
            work.KINDS[self.setup.host_by](self.setup.host, y_pred)


class Retraced(keras.Sequential):
    """A model whose step is a plain `tf.function`, which is traced for each new shape."""

    def make_train_function(self, force=False):
        import tensorflow as tf

        step = tf.function(self.train_step)
        self.train_function = lambda batches: step(next(batches))


class Timer(keras.callbacks.Callback):
    """Feeds the `StepTimer`, and stops the fit once it has a step time."""

    def __init__(self, timer, count):
        super().__init__()
        self.timer = timer
        self.count = count

    def on_epoch_begin(self, epoch, logs=None):
        self.timer.epoch_begins()

    def on_train_batch_begin(self, batch, logs=None):
        self.model.stop_training = self.timer.step_begins(self.count)

    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = self.timer.step_s is not None


class RemoteCheckpoint(keras.callbacks.ModelCheckpoint):
    """Saves the weights as if to a slow disk."""

    def __init__(self, root, setup):
        every = "epoch" if setup.chore_in == "epoch" else 1
        super().__init__(f"{root}/model.weights.h5", save_weights_only=True, save_freq=every)
        self.ms = setup.chore_ms

    def _save_model(self, *args, **kwargs):
        super()._save_model(*args, **kwargs)
        work.sleep(self.ms)


class EachStep(keras.callbacks.Callback):
    """A callback that sleeps after each step."""

    def __init__(self, setup):
        super().__init__()
        self.setup = setup

    def on_train_batch_end(self, batch, logs=None):
        work.sleep(self.setup.chore_ms)


class RemoteLogger(EachStep):
    """The same callback, under a name that marks it as a logger."""


class EachEpoch(keras.callbacks.Callback):
    """A callback that sleeps, or collects garbage, after each epoch."""

    def __init__(self, setup):
        super().__init__()
        self.setup = setup

    def on_epoch_end(self, epoch, logs=None):
        work.sleep(self.setup.chore_ms)
        if self.setup.chore == "gc":
            gc.collect()


def chores(setup, root):
    """The callbacks that do `setup.chore`."""
    if setup.chore == "checkpoint":
        return [RemoteCheckpoint(root, setup)]
    if setup.chore == "logger":
        return [RemoteLogger(setup)]
    if not setup.chore:
        return []
    return [EachStep(setup) if setup.chore_in == "batch" else EachEpoch(setup)]


def model(setup):
    """The compiled model."""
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
    """Yields ever longer sequences, or the same padded to one length."""
    for length in itertools.count(5):
        padded = length if setup.slow == "shapes" else 256
        yield np.ones((1, padded, WIDTH), "float32"), np.ones((1, 4), "float32")


def fit(setup, folder: Path) -> float:
    """Trains with a monitor that writes to `folder`, and returns the seconds that a step takes."""
    timer = StepTimer(in_epochs=bool(setup.steps), drain=drain)
    data = source(setup, setup.steps or 5000, setup.load)
    if setup.slow in ("shapes", "padded"):
        data = (sequences(setup),)
    validation = source(setup, setup.validation, 0) if setup.validation else None
    with tempfile.TemporaryDirectory() as root:
        callbacks = [Timer(timer, setup.executions), *chores(setup, root)]
        model(setup).fit(
            *data,
            batch_size=setup.batch if len(data) > 1 else None,
            validation_data=validation,
            epochs=10_000,
            shuffle=False,
            verbose=0,
            callbacks=[*callbacks, GPUMonitor(output_dir=folder)],
        )
    return timer.step_s
