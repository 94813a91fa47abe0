"""Every use of Keras's private attributes, each with a fallback."""

from collections.abc import Iterable, Iterator
from typing import Any

from ...records.placement import TensorKind
from ...runtime.attributes import has, stored


def stored_value(variable: Any) -> Any:
    """Return a variable's tensor, or None while it has none.

    The public `value` would then create one.
    """
    return getattr(variable, "_value", variable)


def sublayers(layer: Any) -> list[Any]:
    """Return the layers directly inside `layer`."""
    if hasattr(layer, "_flatten_layers"):
        return list(layer._flatten_layers(include_self=False, recursive=False))
    return list(getattr(layer, "layers", ()))


def own_variables(layer: Any) -> Iterator[tuple[TensorKind, Any]]:
    """Yield the layer's own variables, each as a "weight" or a "buffer".

    A frozen weight stays in the private list of trainable ones, which tells it from a buffer.
    """
    if has(layer, "_trainable_variables"):
        weights = layer._trainable_variables
        buffers = layer._non_trainable_variables
        weights = [*weights, *_untracked(layer)]
    elif hasattr(layer, "_trainable_weights"):  # Keras 2 lists its lookup tables there too
        lists = (layer._trainable_weights, layer._non_trainable_weights)
        weights, buffers = ([v for v in part if hasattr(v, "device")] for part in lists)
    else:
        inner = {id(weight) for sublayer in sublayers(layer) for weight in sublayer.weights}
        weights = [weight for weight in layer.trainable_weights if id(weight) not in inner]
        buffers = [weight for weight in layer.non_trainable_weights if id(weight) not in inner]
    yield from (("weight", variable) for variable in weights)
    yield from (("buffer", variable) for variable in buffers)


def frozen_variables(layers: Iterable[Any]) -> set[int]:
    """Return the `id` of each of these layers' variables that gets no gradient."""
    return {
        id(variable)
        for layer in layers
        for _, variable in own_variables(layer)
        if not (stored(layer, "_trainable", True) and getattr(variable, "trainable", True))
    }


def _untracked(layer: Any) -> list[Any]:
    """Return the layer's plain `tf.Variable`s.

    Keras 3 does not list them, but TensorFlow does, for checkpoints.
    """
    tracked = vars(layer).get("_self_unconditional_dependency_names", {})
    return [value for value in tracked.values() if hasattr(type(value), "sparse_read")]


def workers(dataset: Any) -> tuple[int, bool]:
    """Return a `PyDataset`'s number of workers, and whether they are processes.

    The public properties warn when a subclass has not called `super().__init__`.
    """
    return stored(dataset, "_workers", 1), bool(stored(dataset, "_use_multiprocessing", False))


def validation_input(model: Any) -> tuple[Any, Any]:
    """Return what `fit` keeps for validation: Keras 3's iterator and Keras 2's handler."""
    return stored(model, "_eval_epoch_iterator"), stored(model, "_eval_data_handler")


def handler_batch_size(handler: Any) -> int | None:
    return getattr(getattr(handler, "_adapter", None), "_batch_size", None)
