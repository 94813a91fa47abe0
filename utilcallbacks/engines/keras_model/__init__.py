"""Reads a Keras model and its data in the same way on every backend.

Nothing here imports Keras or a backend, so it works on Keras 2 and Keras 3 objects alike.

- `tree`: the layers and their names.
- `variables`: where the weights and other state are.
- `settings`: the settings that make steps slow.
- `data`, `keras_2`: the sources of batches.
- `steps`: the compiled step functions.
- `engine`, `tracer`: the base classes that the TensorFlow and JAX engines share.
- `private`: every use of Keras's private attributes.
"""

from .data import pipeline
from .engine import DescribeInput, KerasEngine
from .private import stored_value
from .settings import slow_settings
from .steps import step_functions
from .tracer import GraphTracer
from .tree import SEPARATOR, LayerNames, layers
from .variables import Location, placement

__all__ = [
    "SEPARATOR",
    "DescribeInput",
    "GraphTracer",
    "KerasEngine",
    "LayerNames",
    "Location",
    "layers",
    "pipeline",
    "placement",
    "slow_settings",
    "step_functions",
    "stored_value",
]
