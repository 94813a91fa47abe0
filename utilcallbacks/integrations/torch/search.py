"""Finds a script's models among the objects of the process."""

import gc
import math
import sys
from collections.abc import Sequence
from functools import partial
from itertools import chain, compress, starmap
from typing import Any

import torch

from ...engines.torch.private import modules_in, own_tensors, without_torch_function
from ...engines.torch.storage import zero
from ...runtime import clock
from . import private

_FREE_SEARCHES = 16
_MAX_TIME_SHARE = 0.02  # after those: a script may make an optimizer for each sample


class ModelSearch:
    """A search takes some tens of milliseconds. It calls none of the user's code."""

    def __init__(self) -> None:
        self._count = 0
        self._allowed_at = -math.inf

    @property
    def is_allowed(self) -> bool:
        return self._count < _FREE_SEARCHES or clock.now() >= self._allowed_at

    def trained_by(self, optimizers: Sequence[Any]) -> list[Any]:
        """The fewest whole models that hold the weights of these optimizers.

        If none does, as when an input is optimized, it is the largest model on a GPU, if any.
        """
        wanted = {id(weight) for optimizer in optimizers for weight in _trained(optimizer)}
        found = []
        models = self._whole_models()
        candidates = [(model, set(map(id, weights_in(model)))) for model in models]
        for model, weights in sorted(candidates, key=lambda pair: -len(pair[1] & wanted)):
            if weights & wanted:
                found.append(model)
                wanted -= weights
        return found or sorted((m for m in models if _likelihood(m)[0]), key=_likelihood)[-1:]

    def holding(self, module_id: int | None) -> list[Any]:
        """The model that a module is a part of. With no module, the likeliest model."""
        models = [
            model
            for model in self._whole_models()
            if module_id is None or module_id in map(id, modules_in(model))
        ]
        return sorted(models, key=_likelihood)[-1:]

    def _whole_models(self) -> list[Any]:
        """The modules with weights that are part of no other, and before any graph of one."""
        began = clock.now()
        modules = _all_modules()
        parts = {id(part) for module in modules for part in private.children(module)}
        models = [module for module in modules if id(module) not in parts and weights_in(module)]
        self._count += 1
        self._allowed_at = began + (clock.now() - began) / _MAX_TIME_SHARE
        return sorted(models, key=lambda model: issubclass(type(model), torch.fx.GraphModule))


def weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _trained(optimizer: Any) -> list[Any]:
    """Its weights. DeepSpeed has an optimizer work on copies, and the model's count too."""
    weights = weights_of(optimizer)
    if "deepspeed" in sys.modules:
        stored = (weight for module in _all_modules() for _, weight in own_tensors(module)[0])
        weights += (weight for weight in stored if zero.is_stepped_by(weight, optimizer))
    return weights


def weights_in(model: Any) -> list[Any]:
    named = (pair for module in modules_in(model) for pair in own_tensors(module)[0])
    return list({id(weight): weight for _, weight in named if weight is not None}.values())


def is_on_gpu(weight: Any) -> bool:
    with without_torch_function():
        return not weight.is_cpu and not weight.is_meta


def _likelihood(model: Any) -> tuple[bool, int]:
    weights = weights_in(model)
    with without_torch_function():
        return any(map(is_on_gpu, weights)), sum(weight.numel() for weight in weights)


def _all_modules() -> list[Any]:
    """Builtins alone do this, so no other thread runs while the list of all objects exists.

    That list may hold a tuple which another thread is still building, and could then not resize.
    """
    objects: list[Any] = []
    is_module = partial(type.__subclasscheck__, torch.nn.Module)
    fill = map(objects.extend, starmap(gc.get_objects, [()]))
    select = compress(objects, map(is_module, map(type, objects)))
    empty = starmap(objects.clear, [()])
    found = list(chain(fill, select, empty))  # all three run here, in this order
    return [module for module in found if module is not None and private.is_initialized(module)]
