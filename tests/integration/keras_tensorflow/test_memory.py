"""TensorFlow runs out of memory, or holds a pool beside another framework."""

import pytest
import tensorflow as tf

from tests.integration.keras_tensorflow.ops_kit import BATCH, around, fit
from tests.integration.kit import find, whole
from utilcallbacks.engines.pools import other_pools
from utilcallbacks.keras import GPUMonitor


def too_large(x):
    return x + tf.stop_gradient(tf.fill([BATCH, 1 << 26], x[0, 0])[0, tf.argmax(x[0])])


def raises_as_if_too_large(x):
    message = (
        "OOM when allocating tensor with shape[32,67108864] and type float on "
        "/job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc"
    )
    raise tf.errors.ResourceExhaustedError(None, None, message)


@pytest.mark.parametrize(
    ("function", "eager"),
    [
        (raises_as_if_too_large, True),
        # TensorFlow's allocator waits 10 s for memory before it gives up.
        pytest.param(too_large, False, marks=pytest.mark.slow),
    ],
)
def test_running_out_is_explained_and_the_error_reaches_the_user(function, eager):
    monitor = GPUMonitor()
    with pytest.raises(tf.errors.ResourceExhaustedError):
        fit(around(function, run_eagerly=eager), monitor=monitor)
    assert "weights" in find(whole(monitor.report), "out-of-memory").message
    assert monitor.report.outcome == "failed"


def test_a_started_tensorflow_is_a_pool_for_other_engines_only():
    fit(around())
    assert other_pools("torch") == ("tensorflow",)
    assert other_pools("tensorflow") == ()
