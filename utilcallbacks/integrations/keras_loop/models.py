"""The Keras models and optimizers that a loop's monitor is given."""

import sys
import weakref
from typing import Any

from ...engines.keras_model.tree import is_a
from ...engines.keras_model.variables import is_optimizer
from ...runtime.attributes import stored


class Models:
    """Once `release`d it holds them weakly, so a monitor kept for its report keeps no memory."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        models = _as_list(model)
        optimizers = [] if optimizer is None else _as_list(optimizer)
        for one in models or [model]:
            if not is_a(one, "Model"):
                raise TypeError(
                    f"model must be a keras.Model, or a list of them, not {type(one).__name__}."
                )
        for one in optimizers:
            if not is_optimizer(one):
                raise TypeError(
                    "optimizer must be a Keras optimizer, a list of them, or None, "
                    f"not {type(one).__name__}. Leave one of another library out."
                )
        self._models = [weakref.ref(one) for one in models]
        self._optimizers = [weakref.ref(one) for one in optimizers]
        self._kept: object = (models, optimizers)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds no model: it is good for its report."""
        return object.__new__, (Models,), {"_models": [], "_optimizers": []}

    def release(self) -> None:
        self._kept = None

    @property
    def models(self) -> list[Any]:
        return [one for ref in self._models if (one := ref()) is not None]

    @property
    def optimizers(self) -> list[Any]:
        """Those that were given, and those that the models were compiled with."""
        given = [ref() for ref in self._optimizers]
        compiled = [stored(model, "optimizer") for model in self.models]
        return list(filter(is_optimizer, given + compiled))

    def as_one(self) -> Any:
        """One model, of which each of several is a layer."""
        models = self.models
        if len(models) == 1:
            return models[0]
        keras = sys.modules.get("keras")
        if not (keras and isinstance(models[0], keras.Model)):
            keras = sys.modules["tf_keras"]
        holder = keras.Model(name="models")  # with no name, it would use one of Keras's numbers up
        holder.models = models
        holder.built = all(model.built for model in models)
        return holder


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]
