"""Ctrl-C, and what the user's signal handlers raise, within the tracer of an eager step."""

import pytest

from tests.integration.keras_tensorflow.ops_kit import around, arrays, dataset, fit
from tests.interrupts import Sweep, handled_by, send, time_out
from utilcallbacks.engines.tensorflow import private
from utilcallbacks.engines.tensorflow.eager import EagerWatch
from utilcallbacks.engines.tensorflow.tracer import StepTracer


def test_while_an_op_is_noted_it_stops_the_step(monkeypatch):
    monkeypatch.setattr(EagerWatch, "_ran", send)
    net = around(run_eagerly=True)
    with handled_by(time_out), pytest.raises(TimeoutError):
        fit(net)
    assert int(net.optimizer.iterations) == 0


def test_anywhere_in_the_undoing_of_its_patches():
    def patched():
        return private.constant_op.convert_to_eager_tensor, private._tensors._numpy

    net = around(run_eagerly=True)
    one_batch = dataset(arrays(1))
    before = patched()
    sweep = Sweep(StepTracer._stop, ["utilcallbacks.engines.tensorflow"])
    while sweep.interrupts(lambda: fit(net, one_batch)):
        assert patched() == before
    assert len(sweep.tried) > 2
