"""The names of a model's layers, in the form that `Stray.layer` has."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from types import FrameType
from typing import Any, NamedTuple

import torch

from ... import keras_model
from .frames import local, outwards

_CALLS = ("forward", "call", "_call_impl")


class Layer(NamedTuple):
    """A module that its model knows of."""

    path: str  # empty for a lone model itself
    module: Any
    keras: bool

    def below(self, name: str) -> str:
        """The path of one of its attributes."""
        separator = keras_model.SEPARATOR if self.keras else "."
        return f"{self.path}{separator}{name}" if self.path else name


class Layers:
    """The models as they are in one step. A healthy step needs no names, so they are read late."""

    def __init__(self, models: Sequence[Any]) -> None:
        self._models = models

    @cached_property
    def by_id(self) -> dict[int, Layer]:
        """Each layer comes before those inside it."""
        found: dict[int, Layer] = {}
        for model in self._models:
            root = Layer(type(model).__name__ if len(self._models) > 1 else "", model, False)
            layers = _keras_layers(model) if _is_keras(model) else _modules(root)
            found.update((id(layer.module), layer) for layer in layers)
        return found

    def running(self, frame: FrameType | None, is_users: Callable[[str], bool]) -> str | None:
        """The innermost layer at work, from `frame` outwards: in its call, or a user's method."""
        for outer in outwards(frame):
            code = outer.f_code
            method = code.co_varnames[:1] == ("self",)
            if method and (code.co_name in _CALLS or is_users(code.co_filename)):
                layer = self.by_id.get(id(local(outer, "self")))
                if layer is not None:
                    return layer.path or type(layer.module).__name__
        return None

    def outsider(self, frame: FrameType | None) -> tuple[Any, FrameType] | None:
        """The outermost module at work that the models do not hold, and its outermost frame."""
        found = None
        for outer in outwards(frame):
            owner = local(outer, "self") if outer.f_code.co_varnames[:1] == ("self",) else None
            if isinstance(owner, torch.nn.Module) and outer.f_code.co_name != "__init__":
                if id(owner) in self.by_id:
                    break
                if any(id(inner) in self.by_id for inner in owner.modules()):
                    break  # a wrapper around the model
                found = owner, outer
        return found


def _modules(root: Layer) -> Iterator[Layer]:
    for name, module in root.module.named_modules():
        name = ".".join(part for part in name.split(".") if part != "_orig_mod")
        yield Layer(root.below(name) if name else root.path, module, False)


def _keras_layers(model: Any) -> Iterator[Layer]:
    """With the torch modules that a `TorchModuleWrapper` holds, under the wrapper's name."""
    for parts, layer in keras_model.layers(model):
        path = keras_model.SEPARATOR.join(parts)
        yield Layer(path, layer, True)
        if type(layer).__name__ == "TorchModuleWrapper":
            yield from _modules(Layer(path, layer.module, False))


def _is_keras(model: Any) -> bool:
    return any(cls.__module__.startswith("keras.") for cls in type(model).__mro__)
