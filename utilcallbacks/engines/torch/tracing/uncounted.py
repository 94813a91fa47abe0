"""Finds the kernels of a step that are no ops, and so are missing from its counts."""

from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from . import private


class Uncounted(NamedTuple):
    """Work that ran out of the profiler's sight."""

    name: str  # for `Trace.not_counted`
    unseen: str  # for `Trace.unseen`


_REPLAYS = Uncounted("graph replays", "ops in replayed CUDA graphs")
_COMPILED = Uncounted("compiled code", "ops that torch.compile fused")
_REPLICAS = Uncounted("forward pass", "ops of the forward pass, which DataParallel runs on threads")


def hidden_kernels(called: Sequence[CodeType], ran_compiled: bool) -> Uncounted | None:
    """Judge a step by the Python functions that it `called`."""
    if any(map(private.runs_replicas, called)):
        return _REPLICAS
    if any(map(private.replays_graph, called)):
        return _REPLAYS
    if any(map(private.runs_inductor_output, called)):
        return _COMPILED
    return _COMPILED if ran_compiled and not any(map(private.interprets_graph, called)) else None
