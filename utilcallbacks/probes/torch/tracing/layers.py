"""The names of a model's layers, in the form that `Stray.layer` has."""

from collections.abc import Sequence
from functools import cached_property
from types import FrameType
from typing import Any, NamedTuple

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
            if any(cls.__module__.startswith("keras.") for cls in type(model).__mro__):
                for path, layer in keras_model.layers(model):
                    found[id(layer)] = Layer(keras_model.SEPARATOR.join(path), layer, True)
                continue
            for name, module in model.named_modules():
                name = ".".join(part for part in name.split(".") if part != "_orig_mod")
                found[id(module)] = Layer(root.below(name) if name else root.path, module, False)
        return found

    def running(self, frame: FrameType | None, user: FrameType | None) -> str | None:
        """The innermost layer at work, from `frame` outwards. `user` may be any method of it."""
        for outer in outwards(frame):
            code = outer.f_code
            if (outer is user or code.co_name in _CALLS) and code.co_varnames[:1] == ("self",):
                layer = self.by_id.get(id(local(outer, "self")))
                if layer is not None:
                    return layer.path or type(layer.module).__name__
        return None
