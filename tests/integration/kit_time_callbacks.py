"""Keras callbacks that take time."""

import time

import keras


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
