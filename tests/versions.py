"""Scenarios that need a newer framework than the oldest that works. Older ones skip them."""

from importlib.metadata import version

import pytest
from packaging.version import Version

_RUNS_AHEAD = "may end the simulated job too soon for its speed to be judged"
# A part of the test's id, the package, the least version, and what an older one does.
_NEEDS = (
    ("test_nothing_is_left_in_the_store", "torch", "2.13", "may not list a store's keys"),
    ("with_its_cause[slow_card", "torch", "2.13", _RUNS_AHEAD),
    ("test_waiting_that_every_rank_has", "torch", "2.13", _RUNS_AHEAD),
    ("test_a_context_on_another_ranks_card", "torch", "2.13", _RUNS_AHEAD),
    ("with_its_cause[slow_host_code", "torch", "2.13", "may not average with gloo"),
    ("test_a_straggler_has_the_line", "torch", "2.13", "may not average with gloo"),
    ("test_a_callback[printed-debug_print", "jax", "0.10", "may have no such primitive"),
    ("test_compiled_autograd_is", "torch", "2.8", "has no compiled autograd on a custom device"),
    ("test_emptying_the_cache", "torch", "2.13", "may have no `empty_cache` for a custom device"),
    ("keras_torch/test_fit.py::test_data_of_unknown", "keras", "3.16", "has one step at a time"),
    ("test_bytes_are_given_though_the_last_batch", "keras", "3.16", "hides the batch's size"),
    ("test_a_resumed_fit_goes_on_counting[stop0]", "lightning", "2.6", "may repeat a step"),
    ("test_a_copy_to_numpy[through_scipy", "tensorflow", "2.22", "may hide the copy back"),
    ("keras_jax/test_ops.py::test_a_callback", "keras", "3.12", "may not name layers to JAX"),
    ("keras_jax/test_ops.py::test_a_first_fit", "keras", "3.12", "may not name layers to JAX"),
    ("keras_torch/test_ops.py::test_a_layer_built_on", "keras", "3.12", "may not run it at all"),
    ("keras_jax/test_ops.py::test_a_model_that", "keras", "3.12", "may not name layers to JAX"),
    ("keras_jax/test_ops.py::test_in_the_valid", "keras", "3.12", "may not name layers to JAX"),
    ("keras_jax/test_ops.py::test_a_subclassed", "keras", "3.12", "may not name layers to JAX"),
    ("keras_jax/test_ops.py::test_two_callbacks", "keras", "3.12", "may not name layers to JAX"),
    ("keras_torch/test_time.py::test_several_steps", "keras", "3.16", "has one step at a time"),
    ("test_recurrent_layers[<lambda>-False0]", "keras", "3.12", "may need cuDNN for it"),
    ("test_lookup_layers[buckets", "keras", "3.12", "may not run it at all"),
    ("tensorflow/test_time.py::test_a_shuffle_buffer", "keras", "3.16", "fetches in the graph"),
    ("test_the_wait_for_input_outlives", "keras", "3.16", "fetches in the graph"),
    ("test_a_full_card_that_idles_between", "keras", "3.16", "fetches in the graph"),
    ("keras_jax/test_ops_stand_in.py", "jax", "0.10", "may say that a stand-in's memory is host's"),
    ("test_a_plug_in_without_its_libraries", "jax", "0.6", "may not keep a plug-in's error"),
    ("keras_jax/test_time.py::test_a_few_lengths", "jax", "0.6", "does not announce compiles"),
    ("test_xla_compiles_for_each_new_length", "jax", "0.6", "does not announce compiles"),
)


def skip_those_that_need_more(items):
    for item in items:
        for part, package, least, otherwise in _NEEDS:
            if part in item.nodeid and Version(version(package)) < Version(least):
                reason = f"{package} before {least} {otherwise}"
                item.add_marker(pytest.mark.skip(reason=reason))
