"""The models and optimizers that a loop's monitor is given."""

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from . import private

_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


class Models:
    """The user's modules, each with a name, and their optimizers.

    Once `release`d it holds them weakly, so a monitor kept for its report keeps no memory.
    """

    def __init__(self, model: Any, optimizer: Any) -> None:
        unwrapped = [(name, _unwrapped(given)) for name, given in _items(model, "")]
        named = {id(module): (name, module) for name, module in unwrapped}
        optimizers = [one for _, one in _items(optimizer, "") if one is not None]
        for _, one in named.values() or [("", model)]:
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
        tops = [top for _, top in _items(model, "")]
        given = tops + [private.submodule(top, "module") for top in tops]
        self.compiled = any(map(private.is_compiled, given))
        self._models = {
            name: weakref.ref(m) for name, m in _with_distinct_names(list(named.values()))
        }
        self._optimizers = [weakref.ref(one) for one in optimizers]
        self._kept: object = (named, optimizers)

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
        for name, model in named.items():
            holder.add_module(f"{name}_" if hasattr(holder, name) else name, model)
        return holder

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


def _unwrapped(model: Any) -> Any:
    """The model without its wrappers, so that layers have the names that the user gave them."""
    model = private.uncompiled(model)
    return private.uncompiled(model.module) if isinstance(model, _PARALLEL) else model


def _with_distinct_names(named: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Names a model that has no key after its class, and its position if that is not enough."""
    named = [(name or type(model).__name__, model) for name, model in named]
    counts = Counter(name for name, _ in named)
    return [(f"{n}[{index}]" if counts[n] > 1 else n, m) for index, (n, m) in enumerate(named)]
