"""Findings about time for Keras on JAX. These train on the CPU: JAX has no simulated device."""

import keras
import numpy as np
import pytest

from tests.integration.kit import find, warnings
from tests.integration.kit_keras import Batches, fit, model
from tests.integration.kit_time import blamed, needs_two_cores, silent
from tests.integration.kit_time_keras import Plots


@pytest.fixture(autouse=True)
def no_card(nvml):
    """With one, `gpu-not-used` would be the only finding."""
    nvml.put("count", 0)


@needs_two_cores
def test_a_pydataset_with_no_workers():
    report = fit(model(), Batches(30, 0.05))
    assert "Training waits" in blamed(report, "input-bound/no-workers").message
    assert report.epochs[0].metrics["gpu/input_wait_pct"] > 70


def test_a_slow_callback():
    blamed(fit(model(), 30, callbacks=[Plots(0.05)]), "loop-overhead/callback")


def test_a_fit_from_memory_is_silent():
    silent(fit(model(), 500, epochs=3, callbacks=[Plots(0)]))


def sequences(lengths):
    for length in lengths:
        yield np.ones((1, length, 4), "f"), np.ones((1, 4), "f")


def pooled():
    pool = keras.layers.GlobalAveragePooling1D()
    net = keras.Sequential([keras.Input((None, 4)), pool, keras.layers.Dense(4)])
    net.compile("sgd", "mse")
    return net


def test_xla_compiles_for_each_new_length():
    report = fit(pooled(), sequences(range(5, 99)), steps_per_epoch=25, shuffle=False)
    assert "bucket" in blamed(report, "recompiling/xla").advice


def test_a_few_lengths_are_warm_up():
    report = fit(pooled(), sequences([5, 6, 7] * 400), steps_per_epoch=1000, shuffle=False)
    silent(report)
    assert report.time.compile_s > 0


def test_a_step_that_is_not_jitted():
    report = fit(model(jit_compile=False), 5)
    assert warnings(report) == ["slow-path/eager"]
    assert "jit_compile=False" in find(report, "slow-path").message
