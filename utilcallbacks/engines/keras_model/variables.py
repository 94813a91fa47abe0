"""Finds where a Keras model's weights, buffers, optimizer state and metric state are."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from ...records.placement import Placement, TensorKind
from ...runtime.attributes import has
from ..weights import TensorEntry, held_bytes, summarize
from . import private
from .tree import SEPARATOR, Path, is_a, keras_property, layers

_OPTIMIZERS = ("BaseOptimizer", "_BaseOptimizer", "OptimizerV2")  # the last two are Keras 2's


class Location(NamedTuple):
    """The devices that hold a variable."""

    devices: tuple[str, ...]  # labels of the accelerators with a copy or a shard; none on the CPU
    offloaded: bool = False
    copies: float = 1  # how many times its bytes those devices hold between them


# Gives None for a variable that is not to be counted.
Locate = Callable[[Any], Location | None]


def is_optimizer(value: object) -> bool:
    return is_a(value, *_OPTIMIZERS)


def placement(model: Any, locate: Locate, optimizers: Sequence[Any] = ()) -> Placement | None:
    """Add up the model's variables. One that is replicated or sharded counts once.

    `optimizers` are those that the model does not hold.
    """
    entries = []
    trainable = []
    frozen = private.frozen_variables(layer for _, layer in layers(model))
    devices = set[str]()
    for path, kind, variable in _variables(model, optimizers):
        if (location := locate(variable)) is None:
            continue
        dtype = str(getattr(variable.dtype, "name", variable.dtype))
        elements = math.prod(size or 0 for size in variable.shape)
        entry = TensorEntry(
            path=path,
            kind=kind,
            device=location.devices[0] if location.devices else None,
            bytes=elements * _item_bytes(dtype),
            elements=elements,
            float64=dtype == "float64",
            offloaded=location.offloaded,
            copies=location.copies,
        )
        entries.append(entry)
        if kind == "weight" and id(variable) not in frozen:
            trainable.append(entry)
        if kind in ("weight", "buffer"):
            devices.update(location.devices)
    summary = summarize(entries, held_bytes(trainable), SEPARATOR)
    return summary and replace(summary, devices=tuple(sorted(devices)))


def _variables(model: Any, optimizers: Sequence[Any]) -> Iterator[tuple[Path, TensorKind, Any]]:
    """Yield each variable once, with the path of its layer and its kind."""
    seen: set[int] = set()
    owners: dict[str, Path] = {}
    for path, layer in layers(model):
        for kind, variable in private.own_variables(layer):
            if id(variable) not in seen:
                seen.add(id(variable))
                owner = path or (_name(variable),)
                owners.setdefault(
                    getattr(variable, "path", _name(variable)).replace("/", "_"), owner
                )
                yield owner, kind, variable
    # A model with its own train_step may keep more optimizers than the one given to `compile`.
    for optimizer in [*filter(is_optimizer, vars(model).values()), *optimizers]:
        state = optimizer.variables  # a method in Keras 2's legacy optimizers
        for variable in state if isinstance(state, list) else state():
            if id(variable) not in seen:
                seen.add(id(variable))
                owner = _slot_owner(_name(variable), owners) or (type(optimizer).__name__,)
                yield owner, "optimizer-state", variable
    for metric in keras_property(model, "metrics"):
        for part in (metric.metrics if has(metric, "metrics") else None) or (metric,):
            for variable in part.variables:
                if id(variable) not in seen:
                    seen.add(id(variable))
                    yield (part.name,), "metric-state", variable


def _name(variable: Any) -> str:
    return str(variable.name).removesuffix(":0")


def _slot_owner(slot: str, owners: dict[str, Path]) -> Path | None:
    """Return the path of the weight that an optimizer's slot variable belongs to.

    A slot's name contains its weight's: "dense_kernel_momentum", or "Adam/m/dense/kernel".
    """
    scopes = slot.split("/")
    for start in range(len(scopes)):
        name = "_".join(scopes[start:])
        while name and name not in owners:
            name = name.rpartition("_")[0]
        if name:
            return owners[name]
    return None


def _item_bytes(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1
