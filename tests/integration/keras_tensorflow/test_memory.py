"""TensorFlow's peak and its pool, and running out of memory."""

import keras
import pytest
import tensorflow as tf

from tests.integration.keras_tensorflow.ops_kit import BATCH, WIDTH, around, compiled, fit
from tests.integration.kit import find, whole
from utilcallbacks.engines.pools import other_pools
from utilcallbacks.keras import GPUMonitor

MIB = 1 << 20


def reset_peak(*_):
    tf.config.experimental.reset_memory_stats("GPU:0")


def peaks(report):
    return [epoch.metrics["gpu/mem_peak_mib"] for epoch in report.epochs]


@pytest.mark.parametrize("built", [True, False])
def test_identical_epochs_have_the_counters_peak(built):
    layers = [keras.Input((WIDTH,))] * built + [keras.layers.Dense(4096), keras.layers.Dense(4)]
    net = compiled(keras.Sequential(layers))
    reset_peak()
    report = fit(net, epochs=3)
    counter = tf.config.experimental.get_memory_info("GPU:0")["peak"] / MIB
    assert peaks(report)[-1] == pytest.approx(counter)
    assert peaks(report) == sorted(peaks(report))
    assert (report.peak_is_lower_bound, report.ops_not_counted) == (False, None)


def test_a_reset_by_the_user_loses_no_peak():
    def spike(batch, logs):
        if batch == 2:
            tf.fill([4 * MIB], 1.0)
        reset_peak()

    reset_peak()
    report = fit(around(), callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=spike)])
    assert peaks(report)[0] >= 16
    assert not report.peak_is_lower_bound


def test_frozen_weights_have_no_gradients_and_no_optimizer_state():
    layers = [keras.layers.Dense(4096, use_bias=False, trainable=False), keras.layers.Dense(4)]
    net = compiled(keras.Sequential([keras.Input((WIDTH,)), *layers]), "adam")
    memory = fit(net).memory
    trained = 4 * 4097 * 4 / MIB
    found = memory.weights_mib, memory.gradients_mib, memory.optimizer_mib
    assert found == pytest.approx((1 + trained, trained, 2 * trained), abs=1e-3)


@pytest.mark.usefixtures("virtual_time")
def test_a_pool_that_grows_has_no_size_but_has_a_limit():
    report = fit(around())
    metrics = report.epochs[0].metrics
    assert metrics["gpu/mem_reserved_mib"] is None
    assert metrics["gpu/mem_device_mib"] > 500
    assert 1024 < report.memory.headroom_mib < 2048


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
