"""What a Keras model and its data say about themselves, the same on every backend.

Nothing is imported from Keras or a backend, so that Keras 2 and Keras 3 objects both fit.
"""

from .data import pipeline
from .private import stored_value
from .settings import slow_settings
from .steps import change, step_functions
from .tree import SEPARATOR, LayerNames, layers
from .variables import Location, placement

__all__ = [
    "SEPARATOR",
    "LayerNames",
    "Location",
    "change",
    "layers",
    "pipeline",
    "placement",
    "slow_settings",
    "step_functions",
    "stored_value",
]
