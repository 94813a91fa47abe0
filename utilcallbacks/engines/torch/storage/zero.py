"""Reads what DeepSpeed keeps: ZeRO-3's shards, and its optimizer's copies of the weights."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ....runtime.attributes import own_attributes, stored
from .packed import bytes_of
from .shard import Shard

# The list of an optimizer's master weights: under ZeRO-1 and 2, ZeRO-3, bf16 and fp16.
_MASTERS = (
    "single_partition_of_fp32_groups",
    "fp32_partitioned_groups_flat",
    "fp32_groups_flat_partition",
    "fp32_groups_flat",
    "fp32_groups",  # a list for each group
)
_MAX_WRAPPERS = 4


def shard_of(weight: Any) -> Shard | None:
    """Return the shard of a ZeRO-3 weight. The weight itself is empty, on the GPU that uses it."""
    own = own_attributes(weight)
    data = own.get("ds_tensor")
    if data is None:
        return None
    on_disk = stored(data, "final_location") == "nvme"
    is_offloaded = not weight.is_cpu and (data.is_cpu or on_disk)
    elements = stored(data, "ds_numel", data.numel())  # one on disk is empty too
    target = str(weight.device) if is_offloaded else None
    return Shard(weight, data, elements, own["ds_numel"], target, on_disk)


def optimizers_of(owners: Iterable[Any], weights: Sequence[Any]) -> list[Any]:
    """Find DeepSpeed's optimizers, inside these engines and wrappers or from the weights."""
    found = list(map(_optimizer_of, weights))
    for owner in owners:
        for _ in range(_MAX_WRAPPERS):
            found.append(owner)
            owner = own_attributes(owner).get("optimizer")
    distinct = {id(one): one for one in found}.values()
    return [one for one in distinct if not own_attributes(one).keys().isdisjoint(_MASTERS)]


def is_stepped_by(weight: Any, optimizer: Any) -> bool:
    """Whether ZeRO has this optimizer work on a copy of the weight."""
    return own_attributes(_optimizer_of(weight)).get("optimizer") is optimizer


def is_offloaded(optimizer: Any) -> bool:
    """Whether it was told to keep its state, and to compute, on the CPU."""
    own = vars(optimizer)
    return bool(own.get("cpu_offload") or own.get("offload_optimizer"))


def state_of(optimizer: Any) -> Iterator[Any]:
    """Yield the master weights, and the state that the inner optimizer has for them."""
    own = vars(optimizer)
    # ZeRO-3 trains a float32 model's shards in place.
    in_place = set(map(id, own.get("fp16_partitioned_groups_flat", ())))
    for name in _MASTERS:
        for group in own.get(name, ()):
            masters = group if isinstance(group, list) else [group]
            yield from (master for master in masters if id(master) not in in_place)
    for inner in ("optimizer", "backup_optimizer"):  # the second has what is not offloaded
        for state in list(stored(own.get(inner), "state", {}).values()):
            yield from state.values()


def gradient_bytes(optimizer: Any) -> int | None:
    """The GPU memory of this rank's gradients, or None if they are not sharded."""
    own = vars(optimizer)
    if "grad_partitions_flat_buffer" in own:  # ZeRO-3, which may have one for each dtype
        buffers = own.get("grad_partitions_flat_buffers", {}).values()
        buffers = buffers or [own["grad_partitions_flat_buffer"]]
        return sum(bytes_of(b) for b in buffers if isinstance(b, torch.Tensor) and not b.is_cpu)
    if is_offloaded(optimizer):
        return 0
    if own.get("partition_gradients"):  # ZeRO-2
        return int(sum(own["partition_size"]) * own["gradient_accumulation_dtype"].itemsize)
    return None


def _optimizer_of(weight: Any) -> Any:
    own = own_attributes(weight)
    return own.get("_z3_optimizer", own.get("_zero_optimizer"))
