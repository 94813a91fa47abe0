"""The private parts of torch that a job is followed through."""

from collections.abc import Callable
from typing import Any

import torch


def default_store() -> Any:
    """The store through which the ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def buffer_broadcast() -> list[tuple[Any, str]]:
    """Where DDP sends its buffers before each forward pass, past the process group's methods."""
    name = "_broadcast_coalesced"
    return [(torch.distributed, name)] if hasattr(torch.distributed, name) else []


def backward_pass() -> int | None:
    """The number of the backward pass that this thread runs, if it runs one."""
    number = int(getattr(torch._C, "_current_graph_task_id", lambda: -1)())
    return None if number < 0 else number


def after_backward(callback: Callable[[], None]) -> None:
    """Has `callback` called at the very end of the backward pass that this is called from.

    DDP and FSDP wait for the other ranks in callbacks of their own, which they may queue later
    than this one. So it is queued twice, and goes to the back.
    """
    engine = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: engine.queue_callback(callback))
