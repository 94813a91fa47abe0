"""Placement on Keras 2, whose step reads its own batch and is converted by AutoGraph."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras

from tests.integration.keras_2.keras_2_kit import BATCH, WIDTH, Custom, arrays, fit, model, placed
from tests.integration.kit import name
from utilcallbacks.keras import GPUMonitor

WAYS = [{}, {"steps_per_execution": 2}, {"run_eagerly": True}]


def pinned(h):
    with tf.device("CPU"):
        return tf.tanh(h)


def square_root(h):
    return h @ tf.linalg.sqrtm(tf.stop_gradient(tf.transpose(h) @ h) + tf.eye(WIDTH)) / 100


def numpy(h):
    return h - tf.reshape(tf.numpy_function(np.median, [tf.stop_gradient(h)], h.dtype), ())


def only(report, wanted, layer="block/custom"):
    assert [(name(f), f.layer) for f in placed(report)] == [(wanted, layer)], placed(report)
    assert report.verdict.ran_on == "mixed"
    return placed(report)[0]


def assert_clean(report):
    assert not placed(report)
    assert "ops" not in report.verdict.summary.partition("Not seen")[2]
    assert report.epochs[-1].metrics["gpu/ops_on_gpu_pct"] > 90


@pytest.mark.parametrize("options", WAYS, ids=str)
@pytest.mark.parametrize(
    ("function", "cause", "text"),
    [
        (pinned, "pinned", "tf.tanh"),
        (square_root, "no-gpu-kernel", "sqrtm"),
        (numpy, "host-callback", "np.median"),
    ],
)
def test_each_cause(function, cause, text, options):
    net = model(function, **options)
    for _ in range(2):
        finding = only(fit(net), f"cpu-op/{cause}")
        assert finding.file == __file__ and text in finding.source


@pytest.mark.parametrize("options", WAYS[:2], ids=str)
def test_a_model_that_was_first_trained_without_the_monitor(options):
    def train(callbacks):
        keras.utils.set_random_seed(1)
        net = model(pinned, keras.layers.Dropout(0.5), **options)
        for used in ([], callbacks):
            net.fit(*arrays(), validation_split=0.25, callbacks=used, verbose=0)
        traces = net.train_function.experimental_get_tracing_count()
        return traces, [weight.tobytes() for weight in net.get_weights()]

    monitor = GPUMonitor()
    assert train([]) == train([monitor])
    only(monitor.report, "cpu-op/pinned")


class Unbuilt(keras.Model):
    def __init__(self):
        super().__init__()
        self.body = keras.Sequential([keras.layers.Dense(WIDTH), Custom(pinned)], name="block")
        self.head = keras.layers.Dense(4)
        self.size = keras.metrics.Mean()

    def call(self, x):
        self.size.update_state(x)
        return self.head(self.body(x))


def test_an_unbuilt_subclassed_model():
    net = Unbuilt()
    net.compile("sgd", "mse")
    only(fit(net), "cpu-op/pinned")


@pytest.mark.parametrize("optimizer", [keras.optimizers.Adam, keras.optimizers.legacy.Adam])
def test_an_embedding_built_on_the_cpu(optimizer):
    ids = keras.Input((6,), dtype="int32")
    with tf.device("CPU"):
        h = keras.layers.Embedding(1000, 16, name="table")(ids)
    net = keras.Model(ids, keras.layers.Dense(4)(keras.layers.Flatten()(h)))
    net.compile(optimizer(), "mse")
    only(fit(net, (np.ones((4 * BATCH, 6), "int32"), arrays()[1])), "cpu-tensor/weight", "table")


@pytest.mark.parametrize("options", [*WAYS, {"jit_compile": True}], ids=str)
def test_the_healthy_twin(options):
    layers = (keras.layers.BatchNormalization(), keras.layers.Dropout(0.1), tf.tanh)
    inner = keras.optimizers.Adam(global_clipnorm=1.0)
    optimizer = keras.mixed_precision.LossScaleOptimizer(inner)
    net = model(*layers, optimizer=optimizer, metrics=["accuracy"], **options)
    assert_clean(fit(net, validation_split=0.25))


def test_a_text_model():
    layers = keras.layers
    net = keras.Sequential(
        [
            keras.Input((1,), dtype="string"),
            layers.TextVectorization(vocabulary=["red", "blue"]),
            layers.Embedding(4, 8),
            layers.SimpleRNN(8),
            layers.Dense(4),
        ]
    )
    net.compile("adam", "mse")
    assert_clean(fit(net, (np.array(["red blue"] * 4 * BATCH), arrays()[1])))
