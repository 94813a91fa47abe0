"""A fault is found however the step is run, and looking for it changes nothing."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.integration.keras_tensorflow.ops_kit import (
    CLASSES,
    NO_READINGS,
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
    train,
    unseen,
)
from tests.integration.kit import find, warnings
from utilcallbacks.keras import GPUMonitor

WAYS = [{}, {"steps_per_execution": 3}, {"run_eagerly": True}]


def pinned(h):
    with tf.device("CPU"):
        return tf.tanh(h)


def square_root(h):
    return h @ tf.linalg.sqrtm(tf.stop_gradient(tf.transpose(h) @ h) + tf.eye(WIDTH)) / 100


def numpy(h):
    return h - tf.reshape(tf.numpy_function(np.median, [tf.stop_gradient(h)], h.dtype), ())


FAULTS = {
    "pinned": (pinned, "tf.tanh"),
    "no-gpu-kernel": (square_root, "sqrtm"),
    "host-callback": (numpy, "numpy_function"),
}


class InValidation(Custom):
    def call(self, h, training=False):
        return h if training else self.function(h)


def check(report, cause="pinned", layer="block/custom"):
    finding = only(report, f"cpu-op/{cause}")
    assert (finding.layer, finding.file) == (layer, __file__)
    assert FAULTS[cause][1] in finding.source
    assert ops_share(report) < 100 or "validation" in finding.message
    return finding


@pytest.mark.parametrize("cause", FAULTS)
@pytest.mark.parametrize("options", WAYS, ids=str)
def test_a_first_fit_and_a_second(options, cause):
    model = around(FAULTS[cause][0], **options)
    monitor = GPUMonitor()
    check(fit(model, monitor=monitor), cause)
    check(fit(model, monitor=monitor), cause)


@pytest.mark.parametrize("cause", FAULTS)
@pytest.mark.parametrize("options", WAYS[:2], ids=str)
def test_a_model_that_was_first_trained_without_the_monitor(options, cause):
    model = around(FAULTS[cause][0], **options)
    train(model)
    check(fit(model), cause)


@pytest.mark.parametrize("options", WAYS[:2], ids=str)
def test_a_validation_step_that_first_ran_without_the_monitor(options):
    model = around(InValidation(pinned), **options)
    train(model, validate=True)
    assert "validation step" in check(fit(model, validate=True)).message


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_the_healthy_twin(options):
    model = around(tf.tanh, metrics=["accuracy"], **options)
    train(model)
    report = fit(model, validate=True)
    assert_clean(report)
    assert ops_share(report) == 100


@pytest.mark.usefixtures("virtual_time")
def test_a_fit_that_ends_before_the_driver_answers(nvml, caplog):
    nvml.put("delay.nvmlInitWithFlags", 30_000_000)
    report = fit(around(pinned))
    check(report)
    assert warnings(report) == ["cpu-op/pinned"]
    assert report.epochs[0].metrics["gpu/util_pct"] is None
    assert f"Not seen: {NO_READINGS}" in report.verdict.summary
    assert not unseen(report)
    assert "WARNING [cpu-op]" in caplog.text


def test_compiling_again_with_the_fix_silences_it():
    model = around(pinned)
    check(fit(model))
    model.layers[0].layers[1].function = tf.tanh
    assert_clean(fit(compiled(model)))


def test_functions_made_eager_everywhere():
    model = around(pinned)
    tf.config.run_functions_eagerly(True)
    try:
        report = fit(model)
    finally:
        tf.config.run_functions_eagerly(False)
    check(report)
    assert "run_functions_eagerly" in find(report, "slow-path/eager").message


@pytest.mark.parametrize("batches", [1, (2, 3)])
def test_beside_tensorboards_profiler(batches, tmp_path):
    board = keras.callbacks.TensorBoard(tmp_path, profile_batch=batches)
    check(fit(around(pinned), dataset(arrays(6)), [board]))
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_a_users_own_graph_trace_is_left_whole(tmp_path):
    tf.summary.trace_on(graph=True)
    try:
        report = fit(around(pinned))
        with tf.summary.create_file_writer(str(tmp_path)).as_default():
            tf.summary.trace_export("step", step=0)
    finally:
        tf.summary.trace_off()
    assert unseen(report).startswith("ops") and ops_share(report) is None
    assert b"Tanh" in next(tmp_path.iterdir()).read_bytes()


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_a_fault_in_the_validation_step_only(options):
    report = fit(around(InValidation(pinned), **options), validate=True)
    assert "validation step" in check(report).message


class Unbuilt(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.body = keras.layers.Dense(WIDTH)
        self.custom = Custom(function)
        self.head = keras.layers.Dense(CLASSES)

    def call(self, x):
        return self.head(self.custom(self.body(x)))


class OwnStep(Unbuilt):
    def __init__(self, on_gradient):
        super().__init__(tf.tanh)
        self.on_gradient = on_gradient

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=self(x, training=True))
        gradients = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply(list(map(self.on_gradient, gradients)), self.trainable_variables)
        return {"loss": loss}


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_an_unbuilt_subclassed_model(options):
    check(fit(compiled(Unbuilt(pinned), **options)), layer="custom")


@pytest.mark.parametrize("cause", ["pinned", "host-callback"])
def test_a_custom_train_step(cause):
    check(fit(compiled(OwnStep(FAULTS[cause][0]))), cause, layer=None)


def test_a_healthy_custom_train_step():
    assert_clean(fit(compiled(OwnStep(tf.tanh), "adam")))


class TwoNetworks(keras.Model):
    """It has no `call`, and two optimizers of its own, as a GAN has."""

    def __init__(self, function):
        super().__init__()
        self.maker = keras.Sequential([keras.layers.Dense(WIDTH), Custom(function)], name="maker")
        self.critic = keras.Sequential([keras.layers.Dense(1)], name="critic")
        self.first = keras.optimizers.Adam()
        self.second = keras.optimizers.Adam()

    def train_step(self, data):
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_mean(self.critic(self.maker(data[0])))
        for optimizer, net in ((self.first, self.maker), (self.second, self.critic)):
            optimizer.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
        return {"loss": loss}


def test_a_model_with_no_call():
    check(fit(compiled(TwoNetworks(pinned), loss=None)), layer="maker/custom")


def test_a_cpu_scope_around_fit_is_one_finding():
    model = around(tf.tanh)
    with tf.device("CPU"):
        report = fit(model)
    only(report, "cpu-op/pinned")
    assert ops_share(report) < 90


def test_data_of_unknown_length():
    x, y = arrays(1)
    check(fit(around(pinned), ((x, y) for _ in range(3))))


class Counted(keras.layers.Layer):
    traces = 0

    def call(self, h):
        Counted.traces += 1
        return pinned(h) + tf.random.normal(tf.shape(h))


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_no_retrace_and_the_same_weights(options):
    """A first fit is watched as it runs. In a later one, the step that was traced is probed."""

    def two_fits(first=(), second=()):
        keras.utils.set_random_seed(1)
        Counted.traces = 0
        optimizer = keras.optimizers.SGD(momentum=0.9)
        model = around(Counted(), keras.layers.Dropout(0.5), optimizer=optimizer, **options)
        data = dataset(arrays(2)).shuffle(2, seed=1)
        for callbacks in (first, second):
            train(model, data, validate=True, epochs=2, callbacks=list(callbacks))
        state = [*model.variables, *optimizer.variables]
        return Counted.traces, [v.numpy().tobytes() for v in state], float(tf.random.normal(()))

    expected = two_fits()
    for which in ["first"] if options.get("run_eagerly") else ["first", "second"]:
        monitor = GPUMonitor()
        assert two_fits(**{which: [monitor]}) == expected
        assert placed(monitor.report)
