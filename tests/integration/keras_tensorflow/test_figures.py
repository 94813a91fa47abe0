"""TensorFlow's metrics, against the simulated GPU's truth, in virtual time."""

import pytest

from tests.integration.kit import warnings
from tests.integration.kit_keras import Batches, fit, model
from tests.integration.kit_time import in_virtual_time
from tests.integration.kit_time_keras import (
    no_prefetching_thread,  # noqa: F401
    virtual_time_reaches_the_pipeline,
)

pytestmark = in_virtual_time


@pytest.mark.parametrize("input_s", [0, pytest.param(0.3, marks=virtual_time_reaches_the_pipeline)])
def test_utilization(input_s):
    report = fit(model(0.1), Batches(12, input_s), epochs=2)
    metrics = report.epochs[1].metrics
    assert metrics["gpu/util_pct"] == pytest.approx(100 * 0.1 / (0.1 + input_s), abs=2)
    assert metrics["gpu/step_ms"] == pytest.approx(1e3 * (0.1 + input_s))
    assert metrics["gpu/mem_peak_mib"] < metrics["gpu/mem_device_mib"]
    assert bool(warnings(report)) == bool(input_s)
