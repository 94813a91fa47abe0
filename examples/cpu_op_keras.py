"""A Keras layer that quietly runs on the CPU, and the monitor naming it.

It centres each digit's features on their median with NumPy. With --fixed it uses Keras's own op.
"""

import argparse

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

from utilcallbacks.keras import GPUMonitor


class Centre(keras.layers.Layer):
    def __init__(self, fixed: bool) -> None:
        super().__init__(name="centre")
        self.fixed = fixed

    def call(self, h: tf.Tensor) -> tf.Tensor:
        if self.fixed:
            median = keras.ops.median(h, axis=1)
        else:
            median = tf.numpy_function(lambda a: np.median(a, axis=1), [h], h.dtype)
        return h - tf.stop_gradient(tf.reshape(median, (-1, 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="take the median on the GPU")
    fixed = parser.parse_args().fixed

    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(128),
            Centre(fixed),
            keras.layers.ReLU(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # XLA, the default on a GPU, refuses NumPy calls. Turning it off is how they get to stay.
    model.compile("adam", loss, metrics=["accuracy"], jit_compile=False)

    history = model.fit(
        (images / 16).astype("float32"),
        labels,
        batch_size=16,
        epochs=3,
        validation_split=0.2,
        callbacks=[GPUMonitor()],
        verbose=0,
    )
    print(f"validation accuracy: {history.history['val_accuracy'][-1]:.1%}")


if __name__ == "__main__":
    main()
