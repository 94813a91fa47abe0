"""Step times on JAX, whose calls return long before their work is done.

The CPU stands in for a GPU. It runs a program in the background too.
"""

import time

import jax
import keras
import pytest

from tests.integration.keras_jax.test_loops import StatelessStep
from tests.integration.keras_jax.test_ops_stand_in import stand_in  # noqa: F401
from tests.integration.keras_loops import generated
from tests.integration.kit_keras import fit, model
from utilcallbacks.keras import LoopMonitor

STEPS = 12
EPOCHS = 6

pytestmark = pytest.mark.usefixtures("stand_in")


def heavy():
    return model(between=[keras.layers.Dense(1024) for _ in range(4)])


def later_step_ms(report):
    return sum(epoch.metrics["gpu/step_ms"] for epoch in report.epochs[2:]) / (EPOCHS - 2)


def about_that_of(epoch_ends):
    return pytest.approx(1000 * (epoch_ends[-1] - epoch_ends[1]) / STEPS / (EPOCHS - 2), rel=0.5)


def test_a_loop_that_waits_only_after_each_epoch():
    net = heavy()
    step = StatelessStep(net)
    ends = []
    with LoopMonitor(net) as monitor:
        for _ in range(EPOCHS):
            for batch in monitor.epoch(generated(STEPS)):
                step(*batch)
            jax.block_until_ready(step.state)
            ends.append(time.perf_counter())
    assert later_step_ms(monitor.report) == about_that_of(ends)


def test_a_fit():
    ends = []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    report = fit(heavy(), STEPS, epochs=EPOCHS, callbacks=[note])
    assert later_step_ms(report) == about_that_of(ends)
