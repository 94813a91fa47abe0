"""Finds where the weights, buffers, optimizer state and metric state of torch modules are."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from ...records.placement import Placement, TensorKind
from .. import keras_model
from ..weights import TensorEntry, summarize
from . import private
from .gradients import gradient_bytes

Path = tuple[str, ...]

# Levels that torch's wrappers add to a layer's name.
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def placement(models: Sequence[Any], optimizers: Sequence[Any]) -> Placement | None:
    """Add up the tensors. A tied weight counts once, and a sharded one by this rank's part."""
    optimizer_state: list[TensorEntry] = []
    owners: dict[int, TensorEntry] = {}
    weights = []
    sparse: set[int] = set()  # the weights whose gradients are
    computes_on: set[str] = set()  # by FSDP, for weights that it keeps on the CPU
    for path, module, offloads_to in _modules(models):
        for name, kind, tensor in _own_tensors(module):
            if id(tensor) in owners or not _has_data(tensor):
                continue
            target = (offloads_to or _mesh_device(tensor)) if tensor.is_cpu else None
            if target:
                computes_on.add(target)
            owners[id(tensor)] = _entry(path or (name,), kind, tensor, target is not None)
            if kind == "weight":
                weights.append(tensor)
                if vars(module).get("sparse") is True:
                    sparse.add(id(tensor))
    for optimizer in optimizers:
        for weight, state in list(getattr(optimizer, "state", {}).items()):
            if (owner := owners.get(id(weight))) and isinstance(state, dict):
                optimizer_state += (
                    _entry(owner.path, "optimizer-state", value, owner.offloaded)
                    for value in state.values()
                    if isinstance(value, torch.Tensor) and _has_data(value)
                )
    gradients = gradient_bytes(weights, sparse, optimizers)
    summary = summarize([*owners.values(), *optimizer_state], gradients)
    return summary and replace(summary, devices=tuple(sorted({*summary.devices, *computes_on})))


def locate(variable: Any) -> keras_model.Location | None:
    """Return where a Keras variable is, or None if it has no data."""
    tensor = keras_model.stored_value(variable)
    if not isinstance(tensor, torch.Tensor) or not _has_data(tensor):
        return None
    return keras_model.Location(() if tensor.device.type == "cpu" else (str(tensor.device),))


def _modules(models: Sequence[Any]) -> Iterator[tuple[Path, Any, str | None]]:
    """Yield each module with its path, and the device that FSDP computes on if it offloads it."""
    for model in models:
        root = (type(model).__name__,) if len(models) > 1 else ()
        offloads: dict[str, str | None] = {}
        for name, module in model.named_modules():
            target = offloads.get(name.rpartition(".")[0])
            if getattr(vars(module).get("cpu_offload"), "offload_params", False):
                target = str(module.compute_device)
            offloads[name] = None if target == "cpu" else target
            path = (part for part in name.split(".") if part and part not in _WRAPPERS)
            yield (*root, *path), module, offloads[name]


def _own_tensors(module: Any) -> Iterator[tuple[str, TensorKind, Any]]:
    weights, buffers = private.own_tensors(module)
    yield from ((name, "weight", t) for name, t in weights if t is not None)
    is_metric = hasattr(type(module), "metric_state")
    kind: TensorKind = "metric-state" if is_metric else "buffer"
    yield from ((name, kind, t) for name, t in buffers if t is not None)
    if is_metric:  # lists are left out: `compute_on_cpu` keeps them on the CPU on purpose
        states = module.metric_state.items()
        yield from ((name, kind, t) for name, t in states if isinstance(t, torch.Tensor))


def _has_data(tensor: Any) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and not tensor.is_meta


def _mesh_device(tensor: Any) -> str | None:
    """Return the GPU that a distributed tensor is computed on, or None for any other tensor."""
    kind = tensor.device_mesh.device_type if hasattr(type(tensor), "device_mesh") else "cpu"
    return None if kind == "cpu" else f"{kind}:{getattr(torch, kind).current_device()}"


def _entry(path: Path, kind: TensorKind, tensor: Any, offloaded: bool) -> TensorEntry:
    local = private.local_shard(tensor)
    return TensorEntry(
        path=path,
        kind=kind,
        device=None if local.is_cpu else str(local.device),
        bytes=local.numel() * local.element_size(),
        elements=tensor.numel(),
        float64=tensor.dtype == torch.float64,
        offloaded=offloaded,
    )
