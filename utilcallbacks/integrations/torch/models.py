"""The models and optimizers that a loop's monitor is given."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...runtime.attributes import stored
from . import private
from .search import is_on_gpu, weights_in, weights_of

_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_INNER_OPTIMIZER = ("optimizer", "_optimizer")  # of Accelerate's wrapper, and of Fabric's


class Live(Sequence[Any]):
    """A list that is made anew at each use, so that whoever has it keeps no model alive."""

    def __init__(self, make: Callable[[], list[Any]]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[Any]:
        return iter(self._make())

    def __getitem__(self, index: Any) -> Any:
        return self._make()[index]

    def __len__(self) -> int:
        return len(self._make())


class Models:
    """The user's modules, each with a name, and their optimizers.

    Once `release`d it holds them weakly, so a monitor kept for its report keeps no memory.
    """

    def __init__(self, model: Any, optimizer: Any) -> None:
        named = list(_items(model, ""))
        optimizers = [one for _, one in _items(optimizer, "") if one is not None]
        for _, one in named or [("", model)]:
            if not isinstance(one, torch.nn.Module):
                raise TypeError(
                    "model must be a torch.nn.Module, or a list or dict of them, "
                    f"not {type(one).__name__}."
                )
        for one in optimizers:
            if not hasattr(one, "param_groups"):
                raise TypeError(
                    "optimizer must be a torch optimizer, a list or dict of them, or None, "
                    f"not {type(one).__name__}."
                )
        self.compiled = False
        self._models: dict[str, weakref.ref[Any]] = {}
        self._optimizers: list[weakref.ref[Any]] = []
        self._add(named, optimizers)
        self._kept: object = (named, optimizers)

    @classmethod
    def found(cls, modules: Sequence[Any], optimizers: Sequence[Any]) -> "Models":
        """Those of a script, which are held weakly. An optimizer's weights may be in no module."""
        models = cls(torch.nn.Module(), None)
        models.release()
        models.add(modules, optimizers)
        return models

    def add(self, modules: Sequence[Any], optimizers: Sequence[Any]) -> None:
        """Holds these too, weakly."""
        self._add([("", module) for module in modules], optimizers)

    def has(self, optimizer: Any) -> bool:
        """Whether it is one of the optimizers, or is inside one."""
        return any(
            optimizer is one or any(optimizer is stored(one, name) for name in _INNER_OPTIMIZER)
            for one in self.optimizers
        )

    @property
    def are_on_gpu(self) -> bool:
        return self._places() == {True}

    @property
    def are_off_gpu(self) -> bool:
        return self._places() == {False}

    @property
    def are_alive(self) -> bool:
        return bool(self._named() or self.optimizers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Models, (self._named() or torch.nn.Module(), self.optimizers)

    def release(self) -> None:
        self._kept = None

    @property
    def modules(self) -> list[Any]:
        return list(self._named().values())

    @property
    def optimizers(self) -> list[Any]:
        return [one for ref in self._optimizers if (one := ref()) is not None]

    def as_one(self) -> Any:
        """One module, in which each of several models has its name."""
        named = self._named()
        if len(named) == 1:
            return next(iter(named.values()))
        holder = torch.nn.Module()
        if not named:
            private.hold(holder, [w for one in self.optimizers for w in weights_of(one)])
        for name, model in named.items():
            holder.add_module(f"{name}_" if hasattr(holder, name) else name, model)
        return holder

    def _add(self, named: Sequence[tuple[str, Any]], optimizers: Sequence[Any]) -> None:
        layers = [(name, _with_inner(given)) for name, given in named]
        self.compiled |= any(private.is_compiled(one) for _, modules in layers for one in modules)
        unwrapped = [(name, modules[-1]) for name, modules in layers]
        distinct = {id(m): (name, m) for name, m in [*unwrapped, *self._named().items()]}
        self._models = {
            name: weakref.ref(m) for name, m in _with_distinct_names(list(distinct.values()))
        }
        self._optimizers = [weakref.ref(one) for one in (*self.optimizers, *optimizers)]

    def _places(self) -> set[bool]:
        """For each weight, whether it is on a GPU."""
        return {is_on_gpu(weight) for model in self.modules for weight in weights_in(model)}

    def _named(self) -> dict[str, Any]:
        return {name: m for name, ref in self._models.items() if (m := ref()) is not None}


def _items(given: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each value in nested lists and dicts, with the innermost key above it."""
    if isinstance(given, Mapping):
        for key, value in given.items():
            yield from _items(value, str(key).replace(".", "_"))
    elif isinstance(given, list | tuple):
        for value in given:
            yield from _items(value, name)
    else:
        yield name, given


def _with_inner(model: Any) -> list[Any]:
    """The model, then what each wrapper holds. The last has the user's names for its layers."""
    inner = model.module if isinstance(model, _PARALLEL) else private.wrapped(model)
    return [model] if inner is None else [model, *_with_inner(inner)]


def _with_distinct_names(named: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Names a model that has no key after its class, and its position if that is not enough."""
    named = [(name or type(model).__name__, model) for name, model in named]
    counts = Counter(name for name, _ in named)
    return [(f"{n}[{index}]" if counts[n] > 1 else n, m) for index, (n, m) in enumerate(named)]
