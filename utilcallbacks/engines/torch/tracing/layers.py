"""Names a model's layers, in the form that `Stray.layer` has."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ... import keras_model
from ..private import without_wrappers


class Layer(NamedTuple):
    """A module that belongs to a model, with its path there."""

    path: str  # empty for a lone model itself
    module: Any
    keras: bool

    @property
    def name(self) -> str:
        return self.path or type(self.module).__name__

    def path_of(self, name: str) -> str:
        """Return the path of one of its attributes."""
        separator = keras_model.SEPARATOR if self.keras else "."
        return f"{self.path}{separator}{name}" if self.path else name


def layers_of(models: Sequence[Any]) -> dict[int, Layer]:
    """Return the models' layers by the module's `id`. Each comes before those inside it."""
    found: dict[int, Layer] = {}
    for model in models:
        root = Layer(type(model).__name__ if len(models) > 1 else "", model, keras=False)
        layers = _keras_layers(model) if _is_keras(model) else _modules(root)
        found.update((id(layer.module), layer) for layer in layers)
    return found


def _modules(root: Layer) -> Iterator[Layer]:
    for name, module in root.module.named_modules():
        name = ".".join(without_wrappers(name))
        yield Layer(root.path_of(name) if name else root.path, module, keras=False)


def _keras_layers(model: Any) -> Iterator[Layer]:
    """Yield a Keras model's layers, and the torch modules in each `TorchModuleWrapper`."""
    for parts, layer in keras_model.layers(model):
        path = keras_model.SEPARATOR.join(parts)
        yield Layer(path, layer, keras=True)
        if type(layer).__name__ == "TorchModuleWrapper":
            yield from _modules(Layer(path, layer.module, keras=False))


def _is_keras(model: Any) -> bool:
    return any(cls.__module__.startswith("keras.") for cls in type(model).__mro__)
