"""A Keras layer that quietly runs on the CPU, and the monitor naming it.

It scales each digit's features by their spread, taken with NumPy. With --fixed, Keras takes it.
"""

import argparse

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

from utilcallbacks.keras import GPUMonitor


class Scale(keras.layers.Layer):
    """Divides each sample's features by their standard deviation."""

    def __init__(self, fixed: bool) -> None:
        super().__init__(name="scale")
        self.fixed = fixed

    def call(self, h: tf.Tensor) -> tf.Tensor:
        if self.fixed:
            spread = keras.ops.std(h, axis=1)
        else:
            spread = tf.numpy_function(lambda a: np.std(a, axis=1), [h], h.dtype)
        return h / tf.stop_gradient(tf.reshape(spread, (-1, 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="take the spread on the GPU")
    fixed = parser.parse_args().fixed

    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(128),
            Scale(fixed),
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
