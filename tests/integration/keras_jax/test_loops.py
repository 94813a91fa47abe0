"""Hand-written loops over a Keras model on JAX. The first CPU device stands in for a GPU."""

import jax
import jax.numpy as jnp
import keras
import pytest

from tests.integration.keras_jax.test_ops_stand_in import stand_in  # noqa: F401
from tests.integration.keras_loops import *  # noqa: F403
from tests.integration.keras_loops import faults, generated, loop, values
from tests.integration.kit import find
from tests.integration.kit_keras import model
from tests.marks import needs
from utilcallbacks.keras import LoopMonitor

on_stand_in = pytest.mark.usefixtures("stand_in")
knows_the_stand_in = needs("jax", "0.10", "may say that a stand-in's memory is host's")


class StatelessStep:
    """The step of Keras's guide. It donates the model's own arrays in its first call."""

    def __init__(self, net):
        optimizer = keras.optimizers.Adam()
        optimizer.build(net.trainable_variables)
        groups = (net.trainable_variables, net.non_trainable_variables, optimizer.variables)
        self.optimizer = optimizer
        self.state = [[variable.value for variable in group] for group in groups]
        self.traces = 0

        def loss_of(weights, others, x, y):
            prediction, others = net.stateless_call(weights, others, x, training=True)
            return jnp.mean((prediction - y) ** 2), others

        def step(state, x, y):
            self.traces += 1
            weights, others, slots = state
            (loss, others), grads = jax.value_and_grad(loss_of, has_aux=True)(weights, others, x, y)
            weights, slots = optimizer.stateless_apply(slots, grads, weights)
            return loss, [weights, others, slots]

        self._step = jax.jit(step, donate_argnums=0)

    def __call__(self, x, y):
        self.loss, self.state = self._step(self.state, x, y)


class CallsBack(keras.layers.Layer):
    def call(self, x):
        return x + jax.pure_callback(abs, x, jax.lax.stop_gradient(x))

    def compute_output_shape(self, shape):
        return shape


@on_stand_in
@knows_the_stand_in
def test_a_stateless_loop_has_its_placement_and_claims_no_share_of_ops():
    net = model(jit_compile=False)  # which its own step does not heed
    step = StatelessStep(net)
    report = loop(LoopMonitor(net, step.optimizer), step, list(generated(6)), epochs=2)
    assert net.weights[0].value.is_deleted()
    assert faults(report) == []
    assert report.verdict.ran_on == "gpu"
    assert report.epochs[1].metrics["gpu/weights_on_gpu_pct"] == 100
    assert report.epochs[1].metrics["gpu/ops_on_gpu_pct"] is None
    assert "Not seen: the share of ops" in " ".join(str(report).split())


@on_stand_in
@knows_the_stand_in
@pytest.mark.parametrize("is_stateless", [True, False], ids=["stateless", "train_on_batch"])
def test_a_host_callback_is_named(is_stateless):
    net = model(between=[CallsBack(name="stray")])
    step = StatelessStep(net) if is_stateless else net.train_on_batch
    report = loop(LoopMonitor(net), step, generated(6))
    assert "jax.pure_callback" in find(report, "cpu-op/host-callback").source
    assert report.verdict.ran_on == "mixed"


@on_stand_in
def test_a_stateless_loop_is_the_same_with_and_without_the_monitor():
    def outcome(is_watched):
        keras.utils.set_random_seed(0)
        net = model(between=[keras.layers.Dropout(0.3), keras.layers.BatchNormalization()])
        step = StatelessStep(net)
        if is_watched:
            loop(LoopMonitor(net, step.optimizer), step, generated(8))
        else:
            for batch in generated(8):
                step(*batch)
        return values(jax.tree_util.tree_leaves(step.state)), step.traces

    assert outcome(True) == outcome(False)
