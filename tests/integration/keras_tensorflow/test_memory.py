"""TensorFlow runs out of memory, or holds a pool beside another framework."""

import keras
import pytest
import tensorflow as tf

from tests.integration.kit import find, whole
from tests.integration.kit_keras import fit, model
from utilcallbacks.engines.pools import other_pools
from utilcallbacks.keras import GPUMonitor


class TooLarge(keras.layers.Layer):
    def call(self, x):
        return x + tf.stop_gradient(tf.fill([8, 1 << 28], x[0, 0])[0, tf.argmax(x[0])])

    def compute_output_shape(self, shape):
        return shape


def test_running_out_is_explained_and_the_error_reaches_the_user():
    monitor = GPUMonitor()
    with pytest.raises(tf.errors.ResourceExhaustedError):
        fit(model(0, [TooLarge()]), monitor=monitor)
    assert "weights" in find(whole(monitor.report), "out-of-memory").message
    assert monitor.report.outcome == "failed"


def test_a_started_tensorflow_is_a_pool_for_other_engines_only():
    fit(model(0))
    assert other_pools("torch") == ("tensorflow",)
    assert other_pools("tensorflow") == ()
