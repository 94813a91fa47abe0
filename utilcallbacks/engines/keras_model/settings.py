"""The settings of a model that make its steps slow."""

import numbers
import sys
from typing import Any

from ...records.setup import SlowSetting
from ...runtime.attributes import has, stored
from ...runtime.patches import function_behind
from ..keras_backend import backend_of
from .tree import SEPARATOR, is_a, layers

# The recurrent layers that each backend hands to cuDNN.
_CUDNN_LAYERS = {"tensorflow": {"LSTM", "GRU"}, "torch": {"LSTM", "GRU"}, "jax": {"LSTM"}}
_CUDNN_NEEDS = {
    "recurrent_dropout": 0,
    "activation": "tanh",
    "recurrent_activation": "sigmoid",
    "use_bias": True,
    "reset_after": True,
    "unroll": False,
}


def slow_settings(model: Any) -> tuple[SlowSetting, ...]:
    """The settings of the model that put its backend on a slow path."""
    backend = backend_of(model)
    slow = []
    if backend == "tensorflow" and sys.modules[backend].config.functions_run_eagerly():
        slow.append(SlowSetting("eager", "tf.config.run_functions_eagerly(True)"))
    elif backend == "jax" and sys.modules[backend].config.jax_disable_jit:
        slow.append(SlowSetting("eager", "jax_disable_jit=True"))
    elif backend != "torch" and model.run_eagerly:
        slow.append(SlowSetting("eager", "run_eagerly=True"))
    elif backend == "jax" and not model.jit_compile:  # JAX has no graph mode short of XLA
        slow.append(SlowSetting("eager", "jit_compile=False"))
    if backend == "torch" and model.jit_compile:  # Keras keeps cuDNN out of torch.compile
        return ()
    wrappers = set()
    for path, layer in layers(model):
        if is_a(layer, "Bidirectional"):
            wrappers.add(path)
        elif is_a(layer, *_CUDNN_LAYERS.get(backend, ())) and (why := _without_cudnn(layer)):
            shown = path[:-1] if path[:-1] in wrappers else path
            slow.append(SlowSetting("no-cudnn-rnn", why, SEPARATOR.join(shown)))
    return tuple(dict.fromkeys(slow))


def _without_cudnn(layer: Any) -> str | None:
    """The arguments that rule cuDNN out, unless the user turned it down by name."""
    if stored(layer, "use_cudnn") is False:
        return None
    given = {name: _plain(getattr(layer, name)) for name in _CUDNN_NEEDS if has(layer, name)}
    return ", ".join(f"{k}={v!r}" for k, v in given.items() if v != _CUDNN_NEEDS[k]) or None


def _plain(value: object) -> object:
    """A number as it is, and an activation by name, so that no `__repr__` of the user's runs."""
    if value is None or isinstance(value, numbers.Number | str):
        return value
    return (function_behind(value) or type(value)).__name__
