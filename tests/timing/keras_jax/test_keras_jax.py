"""Keras on JAX in real time. It has no simulated device, so this trains on the CPU."""

from tests.integration.kit_keras import Batches, fit, model
from tests.integration.kit_time import blamed, needs_two_cores, silent


@needs_two_cores
def test_a_pydataset_with_no_workers_and_a_fit_from_memory(nvml):
    nvml.put("count", 0)  # with a GPU, `gpu-not-used` would be the only finding
    report = fit(model(), Batches(25, 0.06))
    assert blamed(report, "input-bound/no-workers").cost > 0.5
    silent(fit(model(), 300, epochs=2))
