"""Which engine trains a Keras model. It is asked before any probe is imported."""

import sys

from ..runtime.attributes import has


def backend_of(model: object) -> str:
    """Keras 2 has TensorFlow alone, whatever a Keras 3 in the same process uses."""
    if has(model, "_steps_per_execution") or "keras" not in sys.modules:
        return "tensorflow"
    return str(sys.modules["keras"].backend.backend())
