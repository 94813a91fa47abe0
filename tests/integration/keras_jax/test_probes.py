"""The probes' work is bounded, and a forked child has none of them."""

import jax
import jax.numpy as jnp
from jax._src import monitoring

from tests.integration.kit import in_a_fork
from tests.integration.kit_keras import model
from tests.marks import needs
from utilcallbacks.engines.jax import program
from utilcallbacks.engines.jax.compiles import Compiles
from utilcallbacks.engines.keras_model import LayerNames, pipeline
from utilcallbacks.runtime.sites import Sources


def test_a_function_that_is_called_many_times_is_read_once(monkeypatch):
    function = jax.jit(jnp.sin)
    for _ in range(12):
        function = jax.jit(lambda x, inner=function: inner(inner(x)))
    read = []
    live = program._live
    monkeypatch.setattr(program, "_live", lambda jaxpr: read.append(1) or live(jaxpr))
    counted = program.Program(Sources(), LayerNames(model()))
    counted.add(jax.make_jaxpr(function)(jnp.ones(2)))
    assert counted.device_ops == 2**12 and len(read) < 30


def test_samples_that_are_nested_without_end():
    nested = []
    nested += [nested] * 8
    assert pipeline("train", nested, Sources()).kind == "arrays"


@needs("jax", "0.6", "does not announce compiles")
def test_a_forked_child_has_no_listener():
    def listeners():
        return len(monitoring.get_event_time_span_listeners())

    before = listeners()
    compiles = Compiles()
    try:
        assert (listeners(), in_a_fork(listeners)) == (before + 1, before)
    finally:
        compiles.close()
