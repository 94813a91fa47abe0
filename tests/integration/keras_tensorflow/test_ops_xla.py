"""XLA, the default on a GPU: a step is one program, which runs where its weights are."""

import random

import keras
import pytest
import tensorflow as tf

from tests.integration.keras_tensorflow.ops_kit import (
    WIDTH,
    around,
    assert_clean,
    fit,
    only,
    ops_share,
    train,
)
from tests.integration.kit import find
from tests.integration.machines import assert_not_used
from utilcallbacks.keras import GPUMonitor


def pinned(h):
    with tf.device("CPU"):
        return tf.tanh(h)


@pytest.mark.parametrize("steps", [1, 2])
def test_the_default_on_a_gpu(steps):
    model = around(tf.tanh, jit_compile="auto", steps_per_execution=steps)
    assert model.jit_compile
    for _ in range(2):
        report = fit(model, validate=True)
        assert_clean(report)
        assert "100% of weights and 100% of ops" in report.verdict.summary


def test_xla_ignores_a_device_scope_so_that_is_no_finding():
    report = fit(around(pinned, jit_compile=True))
    assert_clean(report)
    assert ops_share(report) == 100


def test_an_op_that_xla_refuses_reaches_the_user():
    model = around(
        lambda h: tf.reshape(tf.py_function(abs, [h], h.dtype), h.shape), jit_compile=True
    )
    monitor = GPUMonitor()
    with pytest.raises(tf.errors.InvalidArgumentError, match="EagerPyFunc"):
        fit(model, monitor=monitor)
    assert "Stopped by InvalidArgumentError" in monitor.report.verdict.summary


def test_a_cpu_layer_is_named_before_xla_refuses_it(caplog):
    with tf.device("CPU"):
        layer = keras.layers.Dense(WIDTH, name="stray")
        layer.build((None, WIDTH))
    monitor = GPUMonitor()
    with pytest.raises(tf.errors.InvalidArgumentError, match="located in device"):
        fit(around(layer, jit_compile=True), monitor=monitor)
    assert find(monitor.report, "cpu-tensor/weight").layer == "block/stray"
    assert "WARNING [cpu-tensor]" in caplog.text


def test_keras_turns_xla_off_for_a_layer_that_cannot_have_it():
    model = around(pinned)
    model.layers[0].layers[1].supports_jit = False
    model.compile("sgd", "mse")
    assert not model.jit_compile
    only(fit(model), "cpu-op/pinned")


def test_a_compiled_function_inside_a_step_that_is_not():
    assert_clean(fit(around(tf.function(pinned, jit_compile=True))))


def test_a_compiled_function_that_is_pinned():
    compiled = tf.function(tf.tanh, jit_compile=True)

    def on_cpu(h):
        with tf.device("CPU"):
            return compiled(h)

    assert "compiled(h)" in only(fit(around(on_cpu)), "cpu-op/pinned").source


def test_a_model_on_the_cpu_is_one_finding():
    with tf.device("CPU"):
        assert_not_used(fit(around(pinned, jit_compile=True)).to_dict(), "not-selected")


def test_no_retrace_and_the_same_weights():
    def outcome(callbacks):
        random.seed(1)  # Keras takes its layers' seeds from here
        calls = []
        layers = (lambda h: calls.append(1) or h, keras.layers.Dropout(0.5))
        model = around(*layers, optimizer=keras.optimizers.SGD(momentum=0.9), jit_compile=True)
        train(model, epochs=2, callbacks=callbacks)
        return calls, [variable.numpy().tobytes() for variable in model.variables]

    assert outcome([]) == outcome([GPUMonitor()])
