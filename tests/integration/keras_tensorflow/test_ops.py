"""Each cause of CPU work in a TensorFlow step is one finding, with its layer and line."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.integration.keras_tensorflow.ops_kit import (
    CLASSES,
    WIDTH,
    Custom,
    around,
    arrays,
    assert_clean,
    compiled,
    dataset,
    fit,
    only,
    ops_share,
    placed,
)
from tests.marks import needs
from utilcallbacks import FindingError
from utilcallbacks.keras import GPUMonitor

CPU = tf.config.list_physical_devices("CPU")[0].device_type


def resized(h):
    image = tf.image.resize(tf.reshape(h, (-1, 4, 4, 4)), (8, 8), method="area")
    return h + tf.reshape(tf.stop_gradient(image[..., 0]), (-1, WIDTH))


def square_root(h):
    gram = tf.matmul(h, h, transpose_a=True) + tf.eye(WIDTH)
    return h @ tf.linalg.sqrtm(tf.stop_gradient(gram)) / 100


def eigenvalues(h):
    values, _ = keras.ops.eig(keras.ops.stop_gradient(keras.ops.transpose(h) @ h))
    return h / (1 + keras.ops.max(keras.ops.real(values)))


def pooled(h):
    small = tf.nn.fractional_avg_pool(tf.reshape(h, (-1, 8, 8, 1)), [1, 2, 2, 1], seed=1)[0]
    return h + tf.reduce_mean(small)


def whole_product(h):
    counts = tf.cast(h > 0, tf.int64)
    overlap = tf.matmul(counts, counts, transpose_a=True)
    return h @ tf.cast(overlap, h.dtype) / 1000


@pytest.mark.parametrize(
    ("function", "op", "text"),
    [
        (resized, "ResizeArea", "tf.image.resize"),
        (square_root, "MatrixSquareRoot", "sqrtm"),
        (eigenvalues, "Eig", "ops.eig"),
        (pooled, "FractionalAvgPool", "fractional_avg_pool"),
    ],
)
def test_an_op_with_no_gpu_kernel(function, op, text):
    report = fit(around(function))
    finding = only(report, "cpu-op/no-gpu-kernel")
    assert (finding.op, finding.layer, finding.file) == (op, "block/custom", __file__)
    assert text in finding.source
    assert "copied down" in finding.message
    assert "move" not in finding.advice.lower()
    assert 50 < ops_share(report) < 100


def test_a_dtype_with_no_gpu_kernel_is_named():
    finding = only(fit(around(whole_product)), "cpu-op/no-gpu-kernel")
    assert "int64" in finding.message and "Cast" in finding.advice
    assert "overlap = tf.matmul" in finding.source


def test_a_built_in_layer_with_no_gpu_kernel_is_named():
    layers = keras.layers
    grow = layers.UpSampling2D(interpolation="bicubic", name="grow")
    model = around(layers.Reshape((4, 4, 4)), grow, layers.Flatten())
    finding = only(fit(model), "cpu-op/no-gpu-kernel")
    assert (finding.op, finding.layer) == ("ResizeBicubic", "block/grow")


def pinned(h):
    with tf.device("/CPU:0"):
        gram = tf.matmul(h, h, transpose_a=True)
        gram = tf.tanh(gram)
    return h @ gram


def pinned_by_keras(h):
    with keras.device("cpu"):
        return keras.ops.tanh(h)


def pinned_by_a_name(h):
    with tf.name_scope("squash"), tf.device(CPU):
        return helper(h)


def helper(h):
    return tf.tanh(h)


def pinned_in_a_loop(h):
    for _ in range(3):
        with tf.device("cpu"):
            h = tf.tanh(h)
        h = h * 2
    return h


def pinned_in_a_branch(h):
    def on_cpu():
        with tf.device("cpu:0"):
            return tf.tanh(h)

    return tf.cond(tf.reduce_sum(h) > -1e9, on_cpu, lambda: h)


def pinned_in_a_graph_loop(h):
    for _ in tf.range(3):
        with tf.device("/device:CPU:0"):
            h = tf.tanh(h)
    return h


def pinned_around_a_function(h):
    with tf.device("/cpu:0"):
        return tf.function(helper)(h)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (pinned, "gram = tf.matmul"),
        (pinned_by_keras, "keras.ops.tanh"),
        (pinned_by_a_name, "tf.tanh"),
        (pinned_in_a_loop, "tf.tanh"),
        (pinned_in_a_branch, "tf.tanh"),
        (tf.function(pinned_in_a_graph_loop), "tf.tanh"),
        (pinned_around_a_function, "tf.tanh"),
        (tf.function(pinned), "gram = tf.matmul"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_block_pinned_to_the_cpu(function, text):
    finding = only(fit(around(function)), "cpu-op/pinned")
    assert (finding.layer, finding.file) == ("block/custom", __file__)
    assert text in finding.source
    assert "Remove" in finding.advice


def test_the_bytes_that_a_pinned_op_moves():
    finding = only(fit(around(pinned_by_keras), validate=True), "cpu-op/pinned")
    assert "copied down" in finding.message and "KiB" in finding.message


@needs("keras", "3.16", "hides the batch's size")
def test_bytes_are_given_though_the_last_batch_is_short():
    x, y = arrays()
    finding = only(fit(around(pinned_by_keras), (x[:-5], y[:-5])), "cpu-op/pinned")
    assert "copied down" in finding.message


def python(h):
    return tf.ensure_shape(tf.py_function(lambda t: tf.tanh(t), [h], h.dtype), h.shape)


def numpy(h):
    scale = tf.numpy_function(lambda a: np.median(a, axis=0), [h], h.dtype)
    return h - tf.stop_gradient(tf.reshape(scale, (WIDTH,)))


def stateless_numpy(h):
    scale = tf.numpy_function(np.sort, [tf.stop_gradient(h)], h.dtype, stateful=False)
    return h - tf.reshape(scale, tf.shape(h))


@tf.py_function(Tout=tf.float32)
def in_python(h):
    return h * float(np.abs(h.numpy()).max() > 0)


def decorated(h):
    return tf.reshape(in_python(h), tf.shape(h))


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    ("function", "op", "text"),
    [
        (python, "py_function", "tf.py_function"),
        (numpy, "numpy_function", "tf.numpy_function"),
        (stateless_numpy, "numpy_function", "np.sort"),
        (decorated, "py_function", "in_python(h)"),
    ],
)
def test_a_call_into_python(function, op, text, eager):
    finding = only(fit(around(function, run_eagerly=eager)), "cpu-op/host-callback")
    assert (finding.op, finding.layer, finding.file) == (op, "block/custom", __file__)
    assert text in finding.source


def test_a_lambda_layer():
    layer = keras.layers.Lambda(python, output_shape=(WIDTH,), name="wrapped")
    assert only(fit(around(layer)), "cpu-op/host-callback").layer == "block/wrapped"


def test_a_layer_that_is_called_twice_is_one_finding():
    layer = Custom(pinned)
    inputs = keras.Input((WIDTH,))
    outputs = keras.layers.Dense(CLASSES)(layer(keras.layers.Dense(WIDTH)(layer(inputs))))
    assert only(fit(compiled(keras.Model(inputs, outputs))), "cpu-op/pinned").layer == "custom"


def test_two_faults_are_two_findings():
    report = fit(around(Custom(pinned, "first"), Custom(numpy, "second")))
    assert {(f.cause, f.layer) for f in placed(report)} == {
        ("pinned", "block/first"),
        ("host-callback", "block/second"),
    }


def pinned_loss(y, predicted):
    with tf.device("CPU"):
        return tf.reduce_mean(tf.square(y - predicted), axis=-1)


class NumpyLoss(keras.losses.Loss):
    def call(self, y, predicted):
        error = tf.stop_gradient(y - predicted)
        weights = tf.numpy_function(lambda a: np.argsort(a).astype("float32"), [error], tf.float32)
        return tf.reduce_mean(tf.square(y - predicted) * tf.reshape(weights, tf.shape(y)), -1)


def numpy_metric(y, predicted):
    score = tf.numpy_function(lambda a, b: np.median(a - b), [y, predicted], tf.float32)
    return tf.reshape(score, ())


class PinnedMetric(keras.metrics.Mean):
    def update_state(self, y, predicted, sample_weight=None):
        with tf.device("CPU"):
            error = tf.abs(y - predicted)
        super().update_state(error)


@pytest.mark.parametrize(
    ("options", "wanted", "text"),
    [
        (lambda: {"loss": pinned_loss}, "cpu-op/pinned", "tf.square"),
        (lambda: {"loss": NumpyLoss()}, "cpu-op/host-callback", "np.argsort"),
        (lambda: {"metrics": [numpy_metric]}, "cpu-op/host-callback", "np.median"),
        (lambda: {"metrics": [PinnedMetric()]}, "cpu-op/pinned", "tf.abs"),
    ],
)
def test_a_fault_in_a_loss_or_metric(options, wanted, text):
    finding = only(fit(around(**options())), wanted)
    assert (finding.file, finding.layer) == (__file__, None)
    assert text in finding.source


def ignored_on_the_op(h):
    with tf.device("CPU"):
        return tf.tanh(h)  # utilcallbacks: ignore[cpu-op]


def ignored_on_the_block(h):
    with tf.device("CPU"):  # utilcallbacks: ignore[cpu-op]
        return tf.tanh(h)


def ignored_on_a_long_call(h):
    result = tf.py_function(  # utilcallbacks: ignore[cpu-op]
        tf.tanh,
        [h],
        h.dtype,
    )
    return tf.ensure_shape(result, h.shape)


def another_code_ignored(h):
    with tf.device("CPU"):
        return tf.tanh(h)  # utilcallbacks: ignore[host-sync]


@pytest.mark.parametrize(
    "function", [ignored_on_the_op, ignored_on_the_block, ignored_on_a_long_call]
)
def test_an_ignore_comment(function):
    report = fit(around(function))
    assert not placed(report) and report.verdict.ran_on == "gpu"
    assert ops_share(report) < 100


def test_an_ignore_comment_for_another_code():
    only(fit(around(another_code_ignored)), "cpu-op/pinned")


@pytest.mark.usefixtures("virtual_time")  # no finding is raised before the driver has answered
def test_fail_on_stops_the_fit_at_once():
    model = around(pinned)
    with pytest.raises(FindingError, match="cpu-op"):
        fit(model, dataset(arrays(20)), monitor=GPUMonitor(fail_on="cpu-op"))
    assert int(model.optimizer.iterations) < 5


def test_trace_ops_off():
    report = fit(around(pinned), monitor=GPUMonitor(trace_ops=False))
    assert not placed(report) and ops_share(report) is None


def test_the_healthy_twin():
    report = fit(around(tf.tanh), arrays(), validation_split=0.25, epochs=2)
    assert_clean(report)
    assert [epoch.metrics["gpu/ops_on_gpu_pct"] for epoch in report.epochs] == [100, 100]
