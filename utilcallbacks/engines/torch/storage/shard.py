"""This rank's part of a tensor."""

from typing import Any, NamedTuple

import torch

from .. import private


class Shard(NamedTuple):
    """This rank's part of one tensor, which may be all of it."""

    weight: Any  # the parameter that an optimizer has for it
    data: Any  # a tensor with its device and dtype
    elements: int
    whole_elements: int
    offloads_for: str | None = None  # the GPU that it is brought to, if it is kept on the CPU
    on_disk: bool = False


def shard_of(tensor: Any) -> Shard:
    """Return the shard of a `DTensor`, or the whole of any other tensor."""
    local = private.local_shard(tensor)
    target = None
    if local is not tensor and local.is_cpu and (kind := tensor.device_mesh.device_type) != "cpu":
        target = f"{kind}:{getattr(torch, kind).current_device()}"
    return Shard(tensor, local, local.numel(), tensor.numel(), target)
