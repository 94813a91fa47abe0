"""Builds the engine for a Keras model. This is the one module that knows all three engines."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..records.base import Mode
from ..records.events import Task
from ..records.setup import Pipeline
from ..runtime.sites import Sources
from . import keras_model
from .base import Engine
from .keras_backend import backend_of


def create_engine(model: Any, task: Task, sources: Sources) -> Engine:
    """Return the engine of the backend that runs `model`. No other backend is imported."""
    backend = backend_of(model)
    describe_input = partial(_describe_input, sources)
    if backend == "torch":
        from .torch.engine import KerasTorchEngine

        return KerasTorchEngine(model, sources, describe_input)
    if backend == "jax":
        from .jax.engine import JaxEngine

        return JaxEngine(model, task, sources, describe_input)
    from .tensorflow.engine import TensorFlowEngine

    return TensorFlowEngine(model, task, sources, describe_input)


def create_loop_engine(model: Any, optimizers: Sequence[Any], sources: Sources) -> Engine:
    """Return the engine for a loop that takes the batches and makes the steps by itself."""
    backend = backend_of(model)
    describe_input = partial(_describe_iterated, sources)
    if backend == "torch":
        from .torch.engine import KerasTorchEngine

        return KerasTorchEngine(model, sources, describe_input, optimizers)
    if backend == "jax":
        from .jax.loop import JaxLoopEngine

        return JaxLoopEngine(model, "fit", sources, describe_input, optimizers)
    from .tensorflow.loop import TensorFlowLoopEngine

    return TensorFlowLoopEngine(model, "fit", sources, describe_input, optimizers)


def _describe_iterated(sources: Sources, mode: Mode, source: object) -> Pipeline:
    """Only `fit` and the like prefetch a source, or start a `PyDataset`'s workers."""
    if any(_is_from("tensorflow", name, source) for name in ("OwnedIterator", "NumpyIterator")):
        from .tensorflow.private import iterated

        source = iterated(source)
    pipeline = _describe_input(sources, mode, source) or Pipeline(mode, "other")
    if pipeline.kind == "tf.data":
        return pipeline
    if pipeline.kind == "dataloader":
        return replace(pipeline, prefetch=False)
    return replace(pipeline, workers=None, processes=None, prefetch=False)


def _describe_input(sources: Sources, mode: Mode, source: object) -> Pipeline | None:
    """Describe a source of batches. Keras takes every framework's loaders on every backend.

    Whoever made such a loader has already imported its framework.
    """
    if _is_from("tensorflow", "DatasetV2", source):
        from .tensorflow.pipeline import describe as describe_dataset

        return describe_dataset(mode, source, sources)
    if _is_from("torch", "DataLoader", source):
        from .torch.loaders import describe as describe_loader

        return describe_loader(mode, source, sources)
    return keras_model.pipeline(mode, source, sources)


def _is_from(package: str, name: str, source: object) -> bool:
    """Whether `source` is an instance of the package's class of this name."""
    classes = type(source).__mro__
    return any((c.__module__.partition(".")[0], c.__name__) == (package, name) for c in classes)
