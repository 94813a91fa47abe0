"""TensorFlow's figures, against the simulated device's truth."""

import time

import keras
import pytest

from tests.integration.kit import run_script, warnings
from tests.integration.kit_keras import Batches, fit, model
from tools.simgpu import tf_device


@pytest.mark.parametrize("input_s", [0, 0.06])
def test_utilization(input_s):
    marks, step_ends = [], []

    def mark(*_):
        marks.append((time.monotonic(), tf_device.busy_seconds()))

    truth = keras.callbacks.LambdaCallback(
        on_epoch_end=mark, on_train_batch_end=lambda *_, **__: step_ends.append(time.monotonic())
    )
    steps = 35 if input_s else 70
    report = fit(model(0.03), Batches(steps, input_s), callbacks=[truth], epochs=2)
    (start, before), (end, after) = marks
    figures = report.epochs[1].metrics
    assert figures["gpu/util_pct"] == pytest.approx(100 * (after - before) / (end - start), abs=6)
    # TensorFlow may pause between epochs, which is no part of a step.
    step_s = (step_ends[-1] - step_ends[-steps]) / (steps - 1)
    assert figures["gpu/step_ms"] == pytest.approx(1e3 * step_s, rel=0.15)
    assert figures["gpu/mem_peak_mib"] < figures["gpu/mem_reserved_mib"]
    assert bool(warnings(report)) == bool(input_s)


def test_the_default_pool_is_explained_and_is_no_pressure(tmp_path):
    source = """
        from tools.simgpu import tf_device
        tf_device.install(pool=True)
        from tests.integration.kit_keras import fit, model
        for finding in fit(model(0.03), 40).findings:
            print(finding.code, finding.severity, finding.message, finding.advice)
    """
    (line,) = run_script(tmp_path, source).stdout.splitlines()
    assert line.startswith("memory-preallocated info")
    assert "GiB up front" in line
    assert "KiB in use" in line
    assert "batch" not in line
