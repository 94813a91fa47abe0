"""Finds the settings of a Keras model that make its steps slow."""

import numbers
import sys
from typing import Any

from ...records.setup import SlowSetting
from ...runtime.attributes import has, stored
from ...runtime.patches import function_behind
from ..keras_backend import backend_of
from .steps import has_step_function
from .tree import SEPARATOR, is_a, layers

# The recurrent layers that each backend hands to cuDNN.
_CUDNN_LAYERS = {"tensorflow": {"LSTM", "GRU"}, "torch": {"LSTM", "GRU"}, "jax": {"LSTM"}}
_CUDNN_REQUIREMENTS = {
    "recurrent_dropout": 0,
    "activation": "tanh",
    "recurrent_activation": "sigmoid",
    "use_bias": True,
    "reset_after": True,
    "unroll": False,
}


def slow_settings(model: Any) -> tuple[SlowSetting, ...]:
    """Return the settings that make steps run eagerly, or keep an RNN layer from cuDNN."""
    backend = backend_of(model)
    slow = []
    keras_steps = has_step_function(model)  # only then do the settings of `compile` apply
    if backend == "tensorflow" and sys.modules[backend].config.functions_run_eagerly():
        slow.append(SlowSetting("eager", "tf.config.run_functions_eagerly(True)"))
    elif backend == "jax" and sys.modules[backend].config.jax_disable_jit:
        slow.append(SlowSetting("eager", "jax_disable_jit=True"))
    elif keras_steps and backend != "torch" and model.run_eagerly:
        slow.append(SlowSetting("eager", "run_eagerly=True"))
    elif keras_steps and backend == "jax" and not model.jit_compile:  # its only graph mode is XLA
        slow.append(SlowSetting("eager", "jit_compile=False"))
    if keras_steps and backend == "torch" and model.jit_compile:
        return ()  # Keras keeps cuDNN out of torch.compile
    bidirectional = set()
    for path, layer in layers(model):
        if is_a(layer, "Bidirectional"):
            bidirectional.add(path)
        elif is_a(layer, *_CUDNN_LAYERS.get(backend, ())) and (blockers := _cudnn_blockers(layer)):
            shown = path[:-1] if path[:-1] in bidirectional else path
            slow.append(SlowSetting("no-cudnn-rnn", blockers, SEPARATOR.join(shown)))
    return tuple(dict.fromkeys(slow))


def _cudnn_blockers(layer: Any) -> str | None:
    """List the layer's arguments that rule cuDNN out, unless it has `use_cudnn=False`."""
    if stored(layer, "use_cudnn") is False:
        return None
    values = {
        name: _printable(getattr(layer, name)) for name in _CUDNN_REQUIREMENTS if has(layer, name)
    }
    return ", ".join(f"{k}={v!r}" for k, v in values.items() if v != _CUDNN_REQUIREMENTS[k]) or None


def _printable(value: object) -> object:
    """Return a number as it is and an activation by name, so that no user `__repr__` runs."""
    if value is None or isinstance(value, numbers.Number | str):
        return value
    return (function_behind(value) or type(value)).__name__
