"""Light mode under Keras, on every backend, in virtual time. A bed imports these tests."""

import time

import keras
import pytest

from tests.integration.kit import ours_on, warnings, whole
from tests.integration.kit_keras import BACKEND, BATCH, arrays, fit, model
from tests.integration.kit_light import MAX_CALLS, STEP_S, Script, steps_of
from tests.integration.kit_time import about, in_virtual_time
from utilcallbacks.keras import GPUMonitor

pytestmark = [in_virtual_time, pytest.mark.simulated]


@pytest.fixture
def monitor():
    return GPUMonitor()


class EachStep(keras.callbacks.Callback):
    """It sets the pace, as JAX has no simulated GPU."""

    def __init__(self, script):
        super().__init__()
        self.script = script

    def on_train_batch_begin(self, batch, logs=None):
        time.sleep(STEP_S)
        self.script()


def test_a_step_is_only_counted(monitor):
    script = Script()
    with script.counting_calls():
        report = fit(model(), 150, monitor, [EachStep(script)], epochs=2, validation_data=arrays(2))
    assert script.usual_calls <= MAX_CALLS
    assert report.time.light_s > 15
    assert (steps_of(report), report.run.steady.validations) == (300, 2)
    assert report.epochs[1].metrics["gpu/step_ms"] == pytest.approx(1e3 * STEP_S, rel=0.02)
    assert report.epochs[1].metrics["gpu/weights_on_gpu_pct"] is not None


def test_a_long_callback_is_timed_and_is_no_stall(monitor):
    report = fit(model(), 260, monitor, [EachStep(Script(at_250=60))])
    assert report.time.light_s > 5
    assert "stalled" not in warnings(report)
    assert report.time.host["callbacks"] == about(1)


@pytest.mark.skipif(BACKEND == "jax", reason="within a fit, the model has no weights to train")
def test_a_callbacks_own_steps_are_not_counted(monitor):
    def train_once():
        script()
        if script.step == 250:
            net.train_on_batch(*arrays(1))

    script = Script()
    net = model()
    report = fit(net, 260, monitor, [EachStep(train_once)])
    assert report.time.light_s > 5
    assert steps_of(report) == 260


def test_an_error_in_a_callback_ends_the_run_and_leaves_nothing_behind(monitor):
    net = model()
    callbacks = [EachStep(Script(at_250=ValueError())), monitor]
    with pytest.raises(ValueError):
        net.fit(*arrays(260), BATCH, callbacks=callbacks, verbose=0)
    assert not ours_on(net, callbacks[0])
    assert whole(monitor.report).run.end.error == "ValueError"
    assert monitor.report.time.light_s > 5
