"""A variable on the CPU is one finding, and its ops and copies merge into it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.integration.keras_tensorflow.ops_kit import (
    BATCH,
    CLASSES,
    WIDTH,
    around,
    arrays,
    assert_clean,
    compiled,
    dataset,
    fit,
    only,
    placed,
)
from tests.integration.kit import find

WORDS = 5000


def tokens():
    ids = np.random.default_rng(0).integers(WORDS, size=(4 * BATCH, 6))
    return dataset((ids, arrays()[1]))


def embedded(device, **options):
    inputs = keras.Input((6,), dtype="int64")
    with tf.device(device):
        h = keras.layers.Embedding(WORDS, 16, name="table")(inputs)
    outputs = keras.layers.Dense(CLASSES)(keras.layers.GlobalAveragePooling1D()(h))
    return compiled(keras.Model(inputs, outputs), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adam"},
        {"optimizer": "sgd"},
        {"optimizer": "adagrad", "steps_per_execution": 2},
        {"optimizer": "rmsprop", "run_eagerly": True},
    ],
    ids=str,
)
def test_an_embedding_built_on_the_cpu(options):
    report = fit(embedded("CPU", **options), tokens(), validation_data=tokens())
    finding = only(report, "cpu-tensor/weight")
    assert finding.layer == "table"
    assert report.epochs[0].metrics["gpu/weights_on_gpu_pct"] < 1


def test_an_embedding_on_the_gpu():
    assert_clean(fit(embedded("GPU", optimizer="adam"), tokens()))


class HostTable(keras.layers.Embedding):
    def build(self, shape):
        with tf.device("/cpu:0"):
            super().build(shape)

    def call(self, ids):
        with tf.device("/cpu:0"):
            return super().call(ids)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = HostTable(WORDS, 16, name="table")
        self.head = keras.layers.Dense(CLASSES)

    def call(self, ids):
        return self.head(tf.reduce_mean(self.table(ids), axis=1))


def test_a_layer_that_pins_its_weights_and_its_call():
    optimizer = keras.optimizers.AdamW(global_clipnorm=1.0, use_ema=True)
    model = Subclassed()
    model.table.build(None)  # Keras would build it later, and create its weights outside the scope
    finding = only(fit(compiled(model, optimizer), tokens()), "cpu-tensor/weight")
    assert (finding.layer, finding.file) == ("table", __file__)


def test_a_pretrained_layer_in_a_model_that_is_not_built_yet(caplog):
    table = keras.layers.Embedding(WORDS, 16, name="table")
    with tf.device("CPU"):
        table.build(None)
    model = keras.Sequential([table, keras.layers.Flatten(), keras.layers.Dense(CLASSES)])
    assert only(fit(compiled(model), tokens()), "cpu-tensor/weight").layer == "table"
    assert "gpu-not-used" not in caplog.text and "training on GPU:0" in caplog.text


def test_a_block_of_layers_is_one_finding():
    layers = keras.layers
    with keras.device("cpu"):
        inside = [layers.Dense(WIDTH), layers.BatchNormalization(), layers.Dense(WIDTH)]
        tower = keras.Sequential([keras.Input((WIDTH,)), *inside], name="tower")
    finding = only(fit(around(tower, optimizer="adam")), "cpu-tensor/weight")
    assert finding.layer == "block/tower"


def test_a_frozen_layer():
    with tf.device("CPU"):
        frozen = keras.layers.Dense(WIDTH, trainable=False, name="frozen")
        frozen.build((None, WIDTH))
    assert only(fit(around(frozen)), "cpu-tensor/weight").layer == "block/frozen"


class Scaled(keras.layers.Layer):
    """Keras does not track a plain `tf.Variable` as a weight."""

    def __init__(self, device):
        super().__init__(name="scaled")
        with tf.device(device):
            self.scale = tf.Variable(tf.ones((WIDTH, WIDTH)))

    def call(self, h):
        return h @ self.scale


@pytest.mark.parametrize("eager", [False, True])
def test_a_plain_variable_that_keras_does_not_track(eager):
    finding = only(fit(around(Scaled("CPU"), run_eagerly=eager)), "cpu-tensor/weight")
    assert finding.layer == "block/scaled" and "self.scale" in finding.source


@pytest.mark.parametrize("eager", [False, True])
def test_a_variable_outside_the_model(eager):
    with tf.device("CPU"):
        outside = tf.Variable(tf.ones((WIDTH, WIDTH)))
    report = fit(around(lambda h: h @ outside, run_eagerly=eager))
    finding = find(report, "host-transfer/repeated-upload")
    assert placed(report) == [finding] and finding.severity == "warning"
    assert "KiB" in finding.message and "h @ outside" in finding.source


def test_a_plain_variable_on_the_gpu():
    assert_clean(fit(around(Scaled("GPU"))))


def test_optimizer_state_made_on_the_cpu():
    model = around(optimizer="adam")
    with tf.device("CPU"):
        model.optimizer.build(model.trainable_variables)
    report = fit(model)
    on_cpu = any("CPU" in variable.value.device for variable in model.optimizer.variables[2:])
    assert not on_cpu  # Keras keeps each slot beside its weight, whatever the scope
    assert_clean(report)


def test_metric_state_made_on_the_cpu():
    with tf.device("CPU"):
        metric = keras.metrics.AUC(name="auc")
    x, y = arrays()
    model = around(metrics=[metric])
    model.layers[-1].activation = keras.activations.sigmoid
    finding = only(fit(model, dataset((x, y.round()))), "cpu-tensor/metric-state")
    assert finding.layer == "auc" and "scope" in finding.advice
