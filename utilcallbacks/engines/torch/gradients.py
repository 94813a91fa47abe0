"""Finds how much GPU memory the gradients of torch modules take in a step."""

from collections.abc import Sequence
from typing import Any

import torch

from .storage import zero
from .storage.packed import bytes_of
from .storage.shard import shard_of


def gradient_bytes(weights: Sequence[Any], sparse: set[int], optimizers: Sequence[Any]) -> int:
    """Add up the gradients, also those that have been set to None since the last step.

    `sparse` has the `id` of each weight with a sparse gradient, whose size follows the batch.
    """
    known = [optimizer for optimizer in optimizers if hasattr(optimizer, "param_groups")]
    trainable = [weight for weight in weights if weight.requires_grad and weight.is_leaf]
    expected = {id(weight) for optimizer in known for weight in _trained_by(optimizer)}
    # An optimizer may work on copies of the weights, as in mixed precision by hand.
    if expected.isdisjoint(map(id, trainable)):
        with_gradient = [weight for weight in trainable if weight.grad is not None]
        expected = set(map(id, with_gradient or trainable))
    return sum(
        _gpu_bytes(weight if weight.grad is None else weight.grad)
        for weight in trainable
        if id(weight) not in sparse and (weight.grad is not None or id(weight) in expected)
    )


def _trained_by(optimizer: Any) -> list[Any]:
    """Return the weights that get a gradient: a weight that the loss never reaches has no state."""
    weights = [
        weight
        for group in optimizer.param_groups
        for weight in group["params"]
        if isinstance(weight, torch.Tensor) and weight.is_leaf
    ]
    state = getattr(optimizer, "state", {})
    with_gradient = [weight for weight in weights if weight.grad is not None]
    return with_gradient or [weight for weight in weights if weight in state] or weights


def _gpu_bytes(tensor: Any) -> int:
    local = (zero.shard_of(tensor) or shard_of(tensor)).data
    is_dense_on_gpu = not (local.is_cpu or local.is_meta) and local.layout == torch.strided
    return bytes_of(local) if is_dense_on_gpu else 0
