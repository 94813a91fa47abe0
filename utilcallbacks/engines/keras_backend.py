"""Names the backend that trains a Keras model, without importing any engine."""

import sys

from ..runtime.attributes import has


def backend_of(model: object) -> str:
    """Return "tensorflow", "jax" or "torch".

    Keras 2 always uses TensorFlow, whatever a Keras 3 in the same process uses.
    """
    if has(model, "_steps_per_execution") or "keras" not in sys.modules:
        return "tensorflow"
    return str(sys.modules["keras"].backend.backend())
