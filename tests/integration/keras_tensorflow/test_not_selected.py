"""TensorFlow has a GPU, and the user's code keeps the model off it."""

import keras
import pytest
import tensorflow as tf

from tests.integration.keras_tensorflow.ops_kit import around, fit
from tests.integration.kit import run_script
from tests.integration.machines import assert_not_used


@pytest.mark.usefixtures("virtual_time")  # the first line waits for the driver to answer
def test_a_model_built_and_trained_in_a_cpu_scope(caplog):
    logged = []
    hook = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_, **__: logged.append(caplog.text)
    )
    with tf.device("CPU"):
        report = fit(around(), callbacks=[hook])
    assert_not_used(report.to_dict(), "not-selected", ["tf.device"], ["install", "driver"])
    assert "WARNING [gpu-not-used]" in logged[0]
    assert report.epochs[0].metrics["gpu/weights_on_gpu_pct"] == 0


def test_a_model_only_built_there():
    with tf.device("CPU"):
        net = around()
    assert_not_used(fit(net).to_dict(), "not-selected", ["Build"])


def test_a_cpu_strategy():
    with tf.distribute.OneDeviceStrategy("CPU").scope():
        net = around()
    assert_not_used(fit(net).to_dict(), "not-selected", ["strategy"])


@pytest.mark.slow
def test_a_gpu_that_is_made_invisible(tmp_path):
    done = run_script(
        tmp_path,
        """
        import tensorflow as tf
        from tools.simgpu import tf_device

        tf_device.install()
        tf.config.set_visible_devices([], "GPU")
        from tests.integration.kit_keras import fit
        from tests.integration.machines import assert_not_used

        assert_not_used(fit().to_dict(), "not-selected", ["set_visible_devices"])
        """,
    )
    assert done.returncode == 0, done.stderr
