"""Where a model's weights, buffers, optimizer state and metric state are."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from ...records.placement import Placement, TensorKind
from ..weights import Held, summarize
from . import private
from .tree import SEPARATOR, Path, is_a, layers


class Location(NamedTuple):
    """Where a variable is."""

    devices: tuple[str, ...]  # labels of the accelerators with a copy or a shard; none on the CPU
    offloaded: bool = False


# Gives None for a variable that is not to be counted.
Locate = Callable[[Any], Location | None]


def placement(model: Any, locate: Locate) -> Placement | None:
    """Add up the model's variables. One that is replicated or sharded counts once."""
    held, devices = [], set[str]()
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
                owner = path or (variable.name,)
                owners.setdefault(getattr(variable, "path", "").replace("/", "_"), owner)
                yield owner, kind, variable
    # A model with its own train_step may keep more optimizers than the one given to `compile`.
    for optimizer in [value for value in vars(model).values() if is_a(value, "BaseOptimizer")]:
        for variable in optimizer.variables:
            if id(variable) not in seen:
                seen.add(id(variable))
                name = variable.name  # its weight's path, then the slot: "dense_kernel_momentum"
                while name and name not in owners:
                    name = name.rpartition("_")[0]
                yield owners[name] if name else (optimizer.name,), "optimizer-state", variable
    for metric in model.metrics:
        for part in getattr(metric, "metrics", None) or (metric,):
            for variable in part.variables:
                if id(variable) not in seen:
                    seen.add(id(variable))
                    yield (part.name,), "metric-state", variable


def _item_bytes(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1
