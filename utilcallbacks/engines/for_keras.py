"""Builds the engine for a Keras model. This is the one module that knows all three engines."""

from typing import Any

from ..runtime.sites import Sources
from .base import Engine
from .keras_backend import backend_of


def create_engine(model: Any, sources: Sources) -> Engine:
    """Return the engine of the backend that trains `model`. No other backend is imported."""
    backend = backend_of(model)
    if backend == "torch":
        from .torch.engine import KerasTorchEngine

        return KerasTorchEngine(model, sources)
    if backend == "jax":
        from .jax.engine import JaxEngine

        return JaxEngine(model, sources)
    from .tensorflow.engine import TensorFlowEngine

    return TensorFlowEngine(model, sources)
