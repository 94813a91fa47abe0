"""Findings about time for Keras on JAX, in virtual time. JAX has no simulated device."""

import time

import keras
import numpy as np
import pytest

from tests.integration.kit import find, warnings
from tests.integration.kit_keras import Batches, fit, model
from tests.integration.kit_time import about, blamed, in_virtual_time, needs_two_cores, silent
from tests.integration.kit_time_callbacks import Plots
from tests.marks import needs

pytestmark = in_virtual_time

announces_compiles = needs("jax", "0.6", "does not announce compiles")


@pytest.fixture(autouse=True)
def no_gpu(nvml):
    """With one, `gpu-not-used` would be the only finding."""
    nvml.put("count", 0)


@needs_two_cores
def test_a_pydataset_with_no_workers():
    report = fit(model(), Batches(30, 0.05))
    assert "The model waits" in blamed(report, "input-bound/no-workers").message
    assert report.epochs[0].metrics["gpu/input_wait_pct"] == pytest.approx(100, abs=2)


def test_a_slow_callback():
    report = fit(model(), 30, callbacks=[Plots(0.05)])
    assert blamed(report, "loop-overhead/callback").cost == about(1)


def sequences(lengths):
    for length in lengths:
        yield np.ones((1, length, 4), "f"), np.ones((1, 4), "f")


class SlowToTrace(keras.layers.GlobalAveragePooling1D):
    def call(self, inputs):
        time.sleep(0.2)
        return super().call(inputs)


def pooled():
    net = keras.Sequential([keras.Input((None, 4)), SlowToTrace(), keras.layers.Dense(4)])
    net.compile("sgd", "mse")
    return net


@announces_compiles
def test_xla_compiles_for_each_new_length():
    report = fit(pooled(), sequences(range(5, 99)), steps_per_epoch=10, shuffle=False)
    assert "bucket" in blamed(report, "recompiling/xla").advice


@announces_compiles
def test_a_few_lengths_are_warm_up():
    report = fit(pooled(), sequences([5, 6, 7] * 20), steps_per_epoch=40, shuffle=False)
    silent(report)
    assert report.time.compile_s == pytest.approx(3 * 0.2)


def test_a_step_that_is_not_jitted():
    net = keras.Sequential([keras.Input((16,)), keras.layers.Dense(4, use_bias=False)])
    net.compile("sgd", "mse", jit_compile=False)
    report = fit(net, 2)
    assert warnings(report) == ["slow-path/eager"]
    assert "jit_compile=False" in find(report, "slow-path").message
