"""Ctrl-C, and what the user's signal handlers raise, within the tracer of an eager step."""

import pytest

from tests.integration.kit_keras import fit, model
from tests.interrupts import Sweep, handled_by, send, time_out
from utilcallbacks.engines.tensorflow import private
from utilcallbacks.engines.tensorflow.eager import EagerWatch
from utilcallbacks.engines.tensorflow.tracer import StepTracer


def test_while_an_op_is_noted_it_stops_the_step(monkeypatch):
    monkeypatch.setattr(EagerWatch, "_ran", send)
    net = model(0, run_eagerly=True)
    with handled_by(time_out), pytest.raises(TimeoutError):
        fit(net, 3)
    assert int(net.optimizer.iterations) == 0


def test_anywhere_in_the_undoing_of_its_patches():
    def patched():
        return private.constant_op.convert_to_eager_tensor, private._tensors._numpy

    net, before = model(0, run_eagerly=True), patched()
    sweep = Sweep(StepTracer._stop, ["utilcallbacks.engines.tensorflow"])
    while sweep.interrupts(lambda: fit(net, 1)):
        assert patched() == before
    assert len(sweep.tried) > 2
