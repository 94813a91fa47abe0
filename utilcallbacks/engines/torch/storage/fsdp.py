"""Finds this rank's shards of the weights that torch's FSDP manages.

A module's own parameters do not tell: FSDP removes them, empties them or swaps them for whole ones,
depending on its options and on how far the step has got.
"""

import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ....runtime.attributes import own_attributes, stored
from .. import private
from .shard import Shard

# By a module's `id` and a parameter's name. None stands for a weight that is counted elsewhere.
Shards = dict[int, dict[str, Shard | None]]


class FlatParameters:
    """Reads the flat parameters of `FullyShardedDataParallel`, each of which has a *handle*."""

    def __init__(self) -> None:
        # By `id`. A script may delete its model to free the memory.
        self._references: dict[int, weakref.ref[Any]] = {}
        self._has_searched = False

    def shards(self, modules: Sequence[Any]) -> Shards:
        """Return the shards of these modules' weights."""
        kind = getattr(sys.modules.get("torch.distributed.fsdp._flat_param"), "FlatParamHandle", ())
        if not kind:
            return {}
        inside = (own_attributes(module).get("_handle") for module in modules)
        self._references.update((id(one), weakref.ref(one)) for one in inside if type(one) is kind)
        shards = self._known_shards()
        if not self._has_searched and any(_lacks_handle(module, shards) for module in modules):
            # Trainers wrap the model from outside, and nothing in it points to its wrapper.
            self._has_searched = True
            ours = set(map(id, modules))
            for handle in gc.get_referrers(kind):
                if type(handle) is kind and any(id(i.module) in ours for i in _infos(handle)):
                    self._references[id(handle)] = weakref.ref(handle)
            shards = self._known_shards()
        return shards

    def awaits_first_pass(self) -> bool:
        """Whether FSDP has yet to move the buffers to the GPU, as it does in the first pass."""
        flat_parameters = (handle.flat_param for handle in self._handles())
        started = ["_local_shard" in vars(flat) for flat in flat_parameters]
        return bool(started) and not any(started)

    def _handles(self) -> list[Any]:
        return [handle for reference in self._references.values() if (handle := reference())]

    def _known_shards(self) -> Shards:
        shards: Shards = defaultdict(dict)
        for handle in self._handles():
            for module, name, shard in _flat_shards(handle):
                shards[id(module)][name] = shard
        return shards


def resting_weights(modules: Sequence[Any]) -> dict[int, dict[str, Any]]:
    """Return the sharded parameters of `fully_shard`, by a module's `id` and their names.

    After a pass with no backward, the outermost module has whole ones in their place.
    """
    registry = sys.modules.get("torch.distributed._composable_state")
    states = getattr(registry, "_module_state_mapping", {})
    weights: dict[int, dict[str, Any]] = defaultdict(dict)
    ours = set(map(id, modules)) if states else ()
    for module, reference in list(states.items()):
        state = own_attributes(reference()) if id(module) in ours else {}
        groups = state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]
        for parameter in (one for group in groups if group for one in group.fsdp_params):
            info = parameter._module_info
            owners = (info.module, *info.shared_modules)
            names = (info.param_name, *info.shared_param_names)
            for owner, name in zip(owners, names, strict=True):
                weights[id(owner)][name] = parameter.sharded_param
    return weights


def _infos(handle: Any) -> Any:
    return stored(stored(handle, "flat_param"), "_param_infos", ())


def _lacks_handle(module: Any, shards: Shards) -> bool:
    return "_is_fsdp_managed_module" in vars(module) and any(
        name not in shards.get(id(module), ()) and "_fsdp_flattened" in own_attributes(weight)
        for name, weight in private.own_tensors(module)[0]
    )


def _flat_shards(handle: Any) -> Iterator[tuple[Any, str, Shard | None]]:
    flat = handle.flat_param
    data = vars(flat).get("_local_shard", flat)
    target = str(handle.device) if handle._offload_params and handle.device.type != "cpu" else None
    weights = flat._params or [flat] * len(flat._numels)  # with and without `use_orig_params`
    described = zip(flat._param_infos, flat._shard_param_infos, flat._numels, weights, strict=True)
    for info, part, whole, weight in described:
        shard = Shard(weight, data, part.numel_in_shard or 0, whole, target)
        yield info.module, info.param_name, shard
    yield from ((tied.module, tied.param_name, None) for tied in flat._shared_param_infos)
    yield handle._fully_sharded_module, "_flat_param", None
