"""Keras on torch in real time."""

from tests.integration.kit_keras import Batches, fit, model
from tests.integration.kit_time import blamed, needs_two_cores, silent


@needs_two_cores
def test_a_pydataset_with_no_workers_and_with_enough():
    assert blamed(fit(model(0.03), Batches(14, 0.15)), "input-bound/no-workers").cost > 0.5
    silent(fit(model(0.15), Batches(14, 0.15, workers=4)))
