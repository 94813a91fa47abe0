"""Every use of torch's private API that following a loop needs."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from ...runtime.attributes import own_attributes, stored

# What `torch.save` calls, under whatever name the user has imported it.
SAVE_INTERNALS = (("torch.serialization", "_save"), ("torch.serialization", "_legacy_save"))
# What `torch.utils.swap_tensors` calls on each tensor before it swaps their attributes.
BEFORE_SWAP = "_use_count"

# How many autograd nodes this thread has made.
graph_nodes: Callable[[], int | None] = getattr(torch.autograd, "_get_sequence_nr", lambda: None)


def writes(tensor: Any) -> int:
    """How often a tensor has been changed in place."""
    return int(getattr(tensor, "_version", 0))


def has_compiled() -> bool:
    """Whether torch.compile has been at work in this process."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return any(counters.get(name) for name in ("frames", "stats"))


def may_compile() -> bool:
    """Whether anything has been given to torch.compile, which compiles it at its first call."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return has_compiled() or any(backend is not None for backend in backends.values())


def is_compiled(module: Any) -> bool:
    """Whether it comes from `torch.compile(module)`, or has had `module.compile()`."""
    parts = submodule(module, "_orig_mod"), stored(module, "_compiled_call_impl")
    return any(part is not None for part in parts)


def wrapped(module: Any) -> Any:
    """The module within what `torch.compile` or Fabric's `setup` returned. None for any other."""
    inner = (submodule(module, name) for name in ("_orig_mod", "_forward_module"))
    return next((one for one in inner if one is not None), None)


def is_initialized(module: Any) -> bool:
    """Whether `Module.__init__` has run, or a copy has been given its state."""
    return "_modules" in own_attributes(module)


def children(module: Any) -> list[Any]:
    """A module's own submodules, without a call of any method that its class may override."""
    return [child for child in vars(module)["_modules"].values() if child is not None]


def hold(module: Any, tensors: list[Any]) -> None:
    """Makes these a module's weights, whether or not each is a `Parameter`."""
    module._parameters.update((f"weights[{index}]", tensor) for index, tensor in enumerate(tensors))


def submodule(module: Any, name: str) -> Any:
    """None if there is none, without a call of the module's `__getattr__`."""
    modules = stored(module, "_modules")
    return modules.get(name) if isinstance(modules, dict) else None
