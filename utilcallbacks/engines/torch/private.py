"""The private parts of torch that are read outside tracing, each with a fallback."""

import sys
from contextlib import AbstractContextManager
from typing import Any

import torch

from ...runtime.attributes import stored


def compiled_graphs() -> int:
    """How many graphs torch.compile has made in this process. It never imports the compiler."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def local_shard(tensor: Any) -> Any:
    """This rank's part of a distributed tensor. The public `to_local` is an autograd op."""
    return stored(tensor, "_local_tensor", tensor)


def own_tensors(module: Any) -> tuple[Any, Any]:
    """A module's own named parameters and buffers. The public calls take several times as long."""
    own = vars(module)
    if type(own.get("_parameters")) is dict and type(own.get("_buffers")) is dict:
        return own["_parameters"].items(), own["_buffers"].items()
    return module.named_parameters(recurse=False), module.named_buffers(recurse=False)


def without_torch_function() -> AbstractContextManager[None]:
    """Within it, reading a tensor's shape or device calls no subclass and no mode of the user's."""
    context: AbstractContextManager[None] = torch._C.DisableTorchFunction()
    return context
