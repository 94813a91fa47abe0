"""Where a model's weights, buffers, optimizer state and metric state are."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from ...records.placement import Placement, TensorKind
from ...runtime.attributes import has
from ..weights import Held, summarize
from . import private
from .tree import SEPARATOR, Path, is_a, keras_property, layers

_OPTIMIZERS = ("BaseOptimizer", "_BaseOptimizer", "OptimizerV2")  # the last two are Keras 2's


class Location(NamedTuple):
    """Where a variable is."""

    devices: tuple[str, ...]  # labels of the accelerators with a copy or a shard; none on the CPU
    offloaded: bool = False


# Gives None for a variable that is not to be counted.
Locate = Callable[[Any], Location | None]


def placement(model: Any, locate: Locate) -> Placement | None:
    """Add up the model's variables. One that is replicated or sharded counts once."""
    held = []
    devices = set[str]()
    for path, kind, variable in _variables(model):
        if (location := locate(variable)) is None:
            continue
        dtype = str(getattr(variable.dtype, "name", variable.dtype))
        elements = math.prod(size or 0 for size in variable.shape)
        device = location.devices[0] if location.devices else None
        size = elements * _item_bytes(dtype)
        held.append(
            Held(path, kind, device, size, elements, dtype == "float64", location.offloaded)
        )
        if kind in ("weight", "buffer"):
            devices.update(location.devices)
    summary = summarize(held, SEPARATOR)
    return summary and msgspec.structs.replace(summary, devices=tuple(sorted(devices)))


def _variables(model: Any) -> Iterator[tuple[Path, TensorKind, Any]]:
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
    for optimizer in [value for value in vars(model).values() if is_a(value, *_OPTIMIZERS)]:
        state = optimizer.variables  # a method in Keras 2's legacy optimizers
        for variable in state if isinstance(state, list) else state():
            if id(variable) not in seen:
                seen.add(id(variable))
                owner = _owner(_name(variable), owners) or (type(optimizer).__name__,)
                yield owner, "optimizer-state", variable
    for metric in keras_property(model, "metrics"):
        for part in (metric.metrics if has(metric, "metrics") else None) or (metric,):
            for variable in part.variables:
                if id(variable) not in seen:
                    seen.add(id(variable))
                    yield (part.name,), "metric-state", variable


def _name(variable: Any) -> str:
    return str(variable.name).removesuffix(":0")


def _owner(slot: str, owners: dict[str, Path]) -> Path | None:
    """A slot's name holds its weight's: "dense_kernel_momentum", or "Adam/m/dense/kernel"."""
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
