"""The real size of quantized weights, and of tensor subclasses that wrap their data."""

from typing import Any

import torch

from ....runtime.attributes import own_attributes, stored


def parts(tensor: Any) -> list[Any]:
    """Return the plain tensors that hold a tensor's data, the largest first.

    A subclass such as torchao's has the shape and dtype of what it stands for, and no data of its
    own. `__tensor_flatten__` would name its parts, but may be the user's code.
    """
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return [tensor]
    inner = {id(part): part for value in _tensors_of(tensor) for part in parts(value)}
    return sorted(inner.values(), key=bytes_of, reverse=True) or [tensor]


def bytes_of(tensor: Any) -> int:
    """The size of a plain tensor."""
    return int(tensor.numel() * tensor.element_size())


def scale_bytes(module: Any, weight: Any) -> int:
    """The size of what bitsandbytes keeps beside a layer's `weight`, to restore its values."""
    if (state := _state_4bit(module, weight)) is not None:
        return sum(map(bytes_of, (*_tensors_of(state), *_tensors_of(stored(state, "state2")))))
    # An 8-bit weight hands its scales to its layer in the first forward pass.
    owners = (weight, own_attributes(module).get("state"))
    scales = (own_attributes(owner).get("SCB") for owner in owners)
    return next((bytes_of(scale) for scale in scales if isinstance(scale, torch.Tensor)), 0)


def unpacked_elements(module: Any, weight: Any) -> int | None:
    """How many numbers a layer's `weight` stands for, if bitsandbytes has packed it to 4 bits."""
    state = _state_4bit(module, weight)
    shape = None if state is None else stored(state, "shape")
    return None if shape is None else torch.Size(shape).numel()


def _state_4bit(module: Any, weight: Any) -> Any:
    """The layer has it too, for when FSDP has replaced the weight."""
    state = own_attributes(weight).get("quant_state")
    return own_attributes(module).get("quant_state") if state is None else state


def _tensors_of(owner: object) -> list[Any]:
    return [value for value in own_attributes(owner).values() if isinstance(value, torch.Tensor)]
