"""The layers that take GPU time and that hold a fault, on TensorFlow."""

import functools
import os
import time

import keras
import tensorflow as tf

from . import work

PHYSICAL = os.environ.get("TEST_DEVICE") == "cuda"
_MATMULS_IN_A_STEP = 5
_SIDE = 1024

if not PHYSICAL:
    from tools.simgpu import tf_device

    tf_device.install()

drain = tf.test.experimental.sync_devices


@tf.function
def _products(count):
    """Runs `count` matrix products on the GPU."""
    square = tf.random.uniform((_SIDE, _SIDE)) / _SIDE
    for _ in range(count):
        square = square @ square
    return square[0, 0]


@functools.cache
def _product_ms():
    """The measured time of one of those products."""
    _products(200).numpy()
    started = time.perf_counter()
    _products(200).numpy()
    return (time.perf_counter() - started) * 1e3 / 200


def gpu_layer(setup):
    """A layer that keeps the GPU busy for `setup.gpu` milliseconds.

    On the simulator it does nothing, and the model's own matrix products take the time.
    """
    if not PHYSICAL:
        tf_device.set_matmul_seconds(setup.gpu / 1e3 / _MATMULS_IN_A_STEP)
        return keras.layers.Identity()
    count = int(setup.gpu / _product_ms())
    return keras.layers.Lambda(lambda x: x + _products(count), output_shape=lambda shape: shape)


def fault_layer(setup):
    """A layer that calls back into Python for `setup.host` milliseconds."""

    def score(x):
        work.sleep(setup.host)
        return x

    def call(x):
        scored = tf.numpy_function(score, [tf.stop_gradient(x)], x.dtype)
        return x * tf.ensure_shape(scored, x.shape)

    if not setup.host:
        return keras.layers.Identity()
    return keras.layers.Lambda(call, output_shape=lambda shape: shape)
