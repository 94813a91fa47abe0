"""Finds where the weights, buffers, optimizer state and metric state of torch modules are."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from ...records.placement import Placement, TensorKind
from ...runtime.attributes import own_attributes
from .. import keras_model
from ..weights import Path, TensorEntry, summarize
from . import private
from .gradients import gradient_bytes
from .storage import fsdp, hooks, packed, zero
from .storage.shard import Shard, shard_of


class _Layer(NamedTuple):
    """A module, with what it takes over from those around it."""

    path: Path
    module: Any
    hook: hooks.Hook | None
    has_device_map: bool


class _Found(NamedTuple):
    """One tensor of a model."""

    identity: Hashable  # equal for tied weights
    tensor: Any  # what an optimizer has for it
    entry: TensorEntry


class ModelTensors:
    """Reads the tensors of some models and their optimizers."""

    def __init__(self, models: Sequence[Any], optimizers: Sequence[Any]) -> None:
        self._models = models
        self._optimizers = optimizers
        self._flat = fsdp.FlatParameters()

    def placement(self) -> Placement | None:
        """Add up the tensors. A tied weight counts once, and a sharded one by this rank's part."""
        entries: dict[Hashable, TensorEntry] = {}
        owners: dict[int, TensorEntry] = {}  # by the `id` of a weight
        weights = []
        sparse: set[int] = set()  # the weights whose gradients are
        layers = list(_layers(self._models))
        for module, (identity, tensor, entry) in self._tensors(layers):
            entries.setdefault(identity, entry)
            if entry.kind == "weight" and id(tensor) not in owners:
                owners[id(tensor)] = entry
                weights.append(tensor)
                if vars(module).get("sparse") is True:
                    sparse.add(id(tensor))
        deepspeed = zero.optimizers_of([*self._models, *self._optimizers], weights)
        state = dict(_optimizer_state(self._optimizers, owners))
        state.update(_deepspeed_state(deepspeed))
        sharded = [n for n in map(zero.gradient_bytes, deepspeed) if n is not None]
        gradients = sum(sharded) if sharded else gradient_bytes(weights, sparse, self._optimizers)
        history = sum(map(_history_bytes, self._optimizers))
        placement = summarize(
            [*entries.values(), *state.values()], gradients, history_bytes=history
        )
        if placement is None or not placement.devices:
            return placement
        devices = dict.fromkeys((*placement.devices, *_replica_devices(layers)))
        return replace(placement, devices=tuple(devices))

    def _tensors(self, layers: Sequence[_Layer]) -> Iterator[tuple[Any, _Found]]:
        """Yield each of the models' tensors that has data somewhere, with its module."""
        modules = [layer.module for layer in layers]
        flat = self._flat.shards(modules)
        resting = fsdp.resting_weights(modules)
        will_move = self._flat.awaits_first_pass()
        for layer in layers:
            module = layer.module
            shards = flat.get(id(module), {})
            for name, shard in shards.items():
                if shard:
                    entry = _model_entry(layer, name, "weight", shard)
                    yield module, _Found((id(module), name), shard.weight, entry)
            for name, kind, own in _own_tensors(module):
                tensor = resting.get(id(module), {}).get(name, own)
                if name in shards or (will_move and kind == "buffer" and tensor.is_cpu):
                    continue
                if found := _find(layer, name, kind, tensor):
                    yield module, found


def locate(variable: Any) -> keras_model.Location | None:
    """Return where a Keras variable is, or None if it has no data."""
    tensor = keras_model.stored_value(variable)
    if not _has_data(tensor):
        return None
    return keras_model.Location(() if tensor.device.type == "cpu" else (str(tensor.device),))


def _layers(models: Sequence[Any]) -> Iterator[_Layer]:
    for model in models:
        root = (type(model).__name__,) if len(models) > 1 else ()
        by_name: dict[str, _Layer] = {}
        for name, module in model.named_modules():
            outer_name, _, own_name = name.rpartition(".")
            outer = by_name.get(outer_name)
            inherited = outer.hook.for_submodule(own_name) if outer and outer.hook else None
            by_name[name] = _Layer(
                path=(*root, *private.without_wrappers(name)),
                module=module,
                hook=hooks.hook_of(module) or inherited,
                has_device_map=hooks.has_device_map(module) or bool(outer and outer.has_device_map),
            )
        yield from by_name.values()


def _replica_devices(layers: Sequence[_Layer]) -> Iterator[str]:
    """Yield the GPUs to which `DataParallel` copies the weights for each pass."""
    for module in (layer.module for layer in layers):
        if issubclass(type(module), torch.nn.DataParallel):
            yield from (f"{module.src_device_obj.type}:{index}" for index in module.device_ids)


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
    is_tensor = isinstance(tensor, torch.Tensor)
    return is_tensor and not torch.nn.parameter.is_lazy(tensor) and not tensor.is_meta


def _find(layer: _Layer, name: str, kind: TensorKind, tensor: Any) -> _Found | None:
    """Describe one of a layer's tensors. Return None if it has no data anywhere."""
    if _has_data(tensor):
        shard = zero.shard_of(tensor) or shard_of(tensor)
        return _Found(id(tensor), tensor, _model_entry(layer, name, kind, shard))
    if layer.hook is None or not tensor.is_meta:
        return None
    source = layer.hook.source_of(name)
    entry = _model_entry(layer, name, kind, shard_of(tensor))._replace(
        device=None,
        computes_on=layer.hook.gpu,
        offloaded=bool(layer.hook.gpu) and not layer.has_device_map,
        on_disk=source.on_disk,
        by_device_map=layer.has_device_map,
    )
    return _Found(source.identity, tensor, entry)


def _model_entry(layer: _Layer, name: str, kind: TensorKind, shard: Shard) -> TensorEntry:
    entry = _entry(layer.path or (name,), kind, shard)
    if name != "weight" or not (scales := packed.scale_bytes(layer.module, shard.weight)):
        return entry
    elements = packed.unpacked_elements(layer.module, shard.weight) or entry.elements
    return entry._replace(bytes=entry.bytes + scales, elements=elements)


def _entry(path: Path, kind: TensorKind, shard: Shard) -> TensorEntry:
    parts = packed.parts(shard.data)
    data = parts[0]
    is_plain = data is shard.data
    return TensorEntry(
        path=path,
        kind=kind,
        device=None if data.is_cpu or shard.on_disk else str(data.device),
        bytes=shard.elements * data.element_size()
        if is_plain
        else sum(map(packed.bytes_of, parts)),
        elements=shard.whole_elements,
        float64=data.dtype == torch.float64,
        offloaded=shard.offloads_for is not None,
        computes_on=shard.offloads_for,
        on_disk=shard.on_disk,
        share=shard.elements / shard.whole_elements if shard.whole_elements else 1,
    )


def _optimizer_state(
    optimizers: Sequence[Any], owners: dict[int, TensorEntry]
) -> Iterator[tuple[int, TensorEntry]]:
    """Yield the state of the models' weights, each tensor with its `id`: some are shared."""
    for optimizer in optimizers:
        for weight, state in list(getattr(optimizer, "state", {}).items()):
            if (owner := owners.get(id(weight))) and isinstance(state, dict):
                histories = (item for v in state.values() if type(v) is list for item in v)
                for tensor in filter(_has_data, (*state.values(), *histories)):
                    entry = _entry(owner.path, "optimizer-state", shard_of(tensor))
                    if own_attributes(tensor).get("is_paged"):  # CUDA's managed memory
                        entry = entry._replace(device=owner.device, paged=True)
                    yield id(tensor), entry._replace(offloaded=owner.offloaded)


def _history_bytes(optimizer: Any) -> int:
    """L-BFGS keeps two vectors as large as the weights for each of its latest iterations."""
    if not issubclass(type(optimizer), torch.optim.LBFGS):
        return 0
    (group,) = optimizer.param_groups
    return 2 * int(group["history_size"]) * sum(map(packed.bytes_of, group["params"]))


def _deepspeed_state(optimizers: Sequence[Any]) -> Iterator[tuple[int, TensorEntry]]:
    """Yield the state of DeepSpeed's optimizers, which is flat and so belongs to no layer."""
    for optimizer in optimizers:
        for tensor in filter(_has_data, zero.state_of(optimizer)):
            entry = _entry((), "optimizer-state", shard_of(tensor))
            yield id(tensor), entry._replace(offloaded=zero.is_offloaded(optimizer))
