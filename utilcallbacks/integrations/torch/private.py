"""Every use of torch's private API that following a loop needs."""

import sys
from typing import Any

import torch

from ...runtime.attributes import stored

# What `torch.save` calls, under whatever name the user has imported it.
SAVE_INTERNALS = (("torch.serialization", "_save"), ("torch.serialization", "_legacy_save"))
# What `torch.utils.swap_tensors` calls on each tensor before it swaps their attributes.
BEFORE_SWAP = "_use_count"


def graph_nodes() -> int | None:
    """How many autograd nodes this thread has made."""
    count = getattr(torch.autograd, "_get_sequence_nr", None)
    return None if count is None else int(count())


def writes(tensor: Any) -> int:
    """How often a tensor has been changed in place."""
    return int(getattr(tensor, "_version", 0))


def has_compiled() -> bool:
    """Whether torch.compile has been at work in this process."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return any(counters.get(name) for name in ("frames", "stats"))


def is_compiled(module: Any) -> bool:
    """Whether it comes from `torch.compile(module)`, or has had `module.compile()`."""
    return uncompiled(module) is not module or stored(module, "_compiled_call_impl") is not None


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` was given."""
    inner = submodule(module, "_orig_mod")
    return module if inner is None else inner


def submodule(module: Any, name: str) -> Any:
    """None if there is none, without a call of the module's `__getattr__`."""
    modules = stored(module, "_modules")
    return modules.get(name) if isinstance(modules, dict) else None
