"""Host callbacks in a JAX step. There is no GPU here, so each is info: it will stall one."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax.experimental import io_callback

from tests.integration.kit import find, name, warnings, whole
from tests.integration.machines import NO_LIBRARY, stage
from tests.marks import needs
from utilcallbacks.keras import GPUMonitor

BATCH = 16
WIDTH = 32
WAYS = [{}, {"steps_per_execution": 3}, {"run_eagerly": True}, {"jit_compile": False}]
names_layers = needs("keras", "3.12", "may not name layers to JAX")
# An older JAX gives a callback in a custom gradient the line of the forward call.
GRADIENT_LINE = "np.tanh, gradient" if jax.__version_info__ >= (0, 12, 2) else "self.function(h)"


@pytest.fixture(autouse=True)
def no_gpu(nvml, monkeypatch, tmp_path):
    stage(monkeypatch, tmp_path)
    nvml.put("fail.nvmlInitWithFlags", NO_LIBRARY)


class Custom(keras.layers.Layer):
    def __init__(self, function, name="custom"):
        super().__init__(name=name)
        self.function = function

    def call(self, h):
        return self.function(h)

    def compute_output_shape(self, shape):
        return shape


def around(*layers, optimizer="sgd", loss="mse", **options):
    layers = [layer if isinstance(layer, keras.Layer) else Custom(layer) for layer in layers]
    block = keras.Sequential([keras.layers.Dense(WIDTH), *layers], name="block")
    model = keras.Sequential([keras.Input((WIDTH,)), block, keras.layers.Dense(4)])
    model.compile(optimizer, loss, **options)
    return model


def arrays(steps=4):
    random = np.random.default_rng(0)
    return tuple(random.random((steps * BATCH, width), "float32") for width in (WIDTH, 4))


def fit(model, callbacks=(), **options):
    monitor = GPUMonitor()
    model.fit(*arrays(), BATCH, callbacks=[*callbacks, monitor], verbose=0, **options)
    return whole(monitor.report)


def callbacks_in(report):
    return [finding for finding in report.findings if finding.code == "cpu-op"]


def check(report, text, layer="block/custom"):
    finding = find(report, "cpu-op/host-callback")
    assert (finding.severity, finding.layer, finding.file) == ("info", layer, __file__)
    assert text in finding.source
    assert "would stall" in finding.message
    assert report.verdict.ran_on == "cpu"
    return finding


def pure(h):
    fixed = jax.lax.stop_gradient(h)
    return h - jax.pure_callback(np.sort, jax.ShapeDtypeStruct(h.shape, h.dtype), fixed)


def logged(h):
    io_callback(lambda a: None, None, jax.lax.stop_gradient(h))
    return h


def printed(h):
    jax.debug.print("mean {}", h.mean())
    return h


def watched(h):
    jax.debug.callback(lambda a: None, h)
    return h


def in_a_branch(h):
    jax.lax.cond(h.sum() > -1e9, lambda: jax.debug.callback(lambda a: None, h), lambda: None)
    return h


def in_a_scan(h):
    return jax.lax.scan(lambda carry, _: (pure(carry), None), h, length=2)[0]


def in_a_loop(h):
    for _ in range(3):
        h = pure(h)
    return h


def mapped(h):
    def row(r):
        return jax.pure_callback(np.sort, r, r, vmap_method="sequential")

    return h - jax.vmap(row)(jax.lax.stop_gradient(h))


@jax.custom_vjp
def in_the_gradient(h):
    return h


def _backward(_, gradient):
    return (jax.pure_callback(np.tanh, gradient, gradient),)


in_the_gradient.defvjp(lambda h: (h, None), _backward)


@pytest.mark.parametrize(
    ("function", "op", "text"),
    [
        (pure, "pure_callback", "np.sort"),
        (logged, "io_callback", "io_callback("),
        pytest.param(
            printed,
            "debug_print",
            "jax.debug.print",
            marks=needs("jax", "0.10", "may have no such primitive"),
        ),
        (watched, "debug_callback", "jax.debug.callback"),
        (in_a_branch, "debug_callback", "jax.lax.cond"),
        (in_a_scan, "pure_callback", "np.sort"),
        (in_a_loop, "pure_callback", "np.sort"),
        (mapped, "pure_callback", "vmap_method"),
        (jax.jit(pure), "pure_callback", "np.sort"),
        (jax.checkpoint(pure), "pure_callback", "np.sort"),
        (in_the_gradient, "pure_callback", GRADIENT_LINE),
    ],
)
@names_layers
def test_a_callback(function, op, text):
    report = fit(around(function))
    assert check(report, text).op == op
    assert not [code for code in warnings(report) if not code.startswith("gpu-not-used")]


@pytest.mark.parametrize("options", WAYS, ids=str)
@names_layers
def test_a_first_fit_and_a_second(options):
    model = around(pure, **options)
    check(fit(model), "np.sort")
    check(fit(model), "np.sort")


@pytest.mark.parametrize("options", WAYS[:2], ids=str)
@names_layers
def test_a_model_that_was_first_trained_without_the_monitor(options):
    model = around(pure, **options)
    model.fit(*arrays(), BATCH, verbose=0)
    check(fit(model), "np.sort")


class InValidation(Custom):
    def call(self, h, training=False):
        return h if training else self.function(h)


@pytest.mark.parametrize("options", WAYS[:3], ids=str)
@names_layers
def test_in_the_validation_step_only(options):
    report = fit(around(InValidation(pure), **options), validation_split=0.25)
    assert "validation step" in check(report, "np.sort").message


def test_in_a_loss():
    check(fit(around(loss=lambda y, p: jnp.square(pure(p) - y).mean(-1))), "np.sort", None)


def test_in_a_metric():
    def spread(y, predicted):
        return pure(predicted).mean()

    check(fit(around(metrics=[spread])), "np.sort", None)


class Unbuilt(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.custom = Custom(function)
        self.head = keras.layers.Dense(4)

    def call(self, x):
        return self.head(self.custom(x))


class OwnStep(Unbuilt):
    def train_step(self, state, data):
        logs, state = super().train_step(state, data)
        jax.debug.callback(lambda loss: None, logs["loss"])
        return logs, state


@pytest.mark.parametrize(
    ("make", "text", "layer"),
    [(lambda: Unbuilt(pure), "np.sort", "custom"), (lambda: OwnStep(jnp.tanh), "logs[", None)],
)
@names_layers
def test_a_subclassed_model(make, text, layer):
    model = make()
    model.compile("sgd", "mse")
    check(fit(model), text, layer)


@names_layers
def test_two_callbacks_are_two_findings():
    report = fit(around(Custom(pure, "first"), Custom(watched, "second")))
    assert {f.layer for f in callbacks_in(report)} == {"block/first", "block/second"}


def unused(h):
    pure(h)
    return h


def ignored(h):
    jax.debug.callback(lambda a: None, h)  # utilcallbacks: ignore[cpu-op]
    return h


@pytest.mark.parametrize("function", [jnp.tanh, unused, ignored])
def test_no_finding(function):
    report = fit(around(function), validation_split=0.25)
    assert not callbacks_in(report) and "Not seen" not in report.verdict.summary


def test_an_ordinary_optimizer_and_metric():
    optimizer = keras.optimizers.Adam(global_clipnorm=1.0)
    assert not callbacks_in(fit(around(optimizer=optimizer, metrics=["accuracy"])))


def test_ordinary_layers():
    layers = keras.layers
    ids = keras.Input((6,), dtype="int32")
    h = layers.Embedding(50, 8, mask_zero=True)(ids)
    h = layers.LSTM(8, recurrent_initializer="zeros")(
        layers.MultiHeadAttention(2, 4, dropout=0.1)(h, h)
    )
    model = keras.Model(ids, layers.Dense(4)(h))
    monitor = GPUMonitor()
    model.compile("sgd", "mse")
    model.fit(np.ones((4 * BATCH, 6), "int32"), arrays()[1], callbacks=[monitor], verbose=0)
    assert not callbacks_in(whole(monitor.report))


def test_the_log_names_it_in_a_clause(caplog):
    with caplog.at_level("INFO", "utilcallbacks"):
        report = fit(around(pure))
    assert [name(f) for f in report.findings if f.severity == "warning"] == []
    assert caplog.text.count("host-callback") + caplog.text.count("[cpu-op]") == 1
    assert "WARNING" not in caplog.text


class Counted(keras.layers.Layer):
    traces = 0

    def call(self, h):
        Counted.traces += 1
        return pure(h)


@pytest.mark.parametrize("options", WAYS[:3], ids=str)
def test_no_retrace_and_the_same_weights(options):
    def train(callbacks):
        keras.utils.set_random_seed(1)
        Counted.traces = 0
        optimizer = keras.optimizers.SGD(momentum=0.9)
        model = around(Counted(), keras.layers.Dropout(0.5), optimizer=optimizer, **options)
        model.fit(*arrays(), BATCH, 2, validation_split=0.25, callbacks=callbacks, verbose=0)
        state = [*model.variables, *model.optimizer.variables]
        return Counted.traces, [variable.numpy().tobytes() for variable in state]

    monitor = GPUMonitor()
    assert train([]) == train([monitor])
    assert callbacks_in(monitor.report)
