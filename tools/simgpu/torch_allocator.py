"""The simulated allocator's part of `torch.sim`."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

_KEYS = (
    "allocated_bytes.all.current",
    "allocated_bytes.all.peak",
    "reserved_bytes.all.current",
    "reserved_bytes.all.peak",
    "inactive_split_bytes.all.current",
    "num_alloc_retries",
    "num_ooms",
    "num_device_alloc",
    "num_device_free",
)


def functions(library: ctypes.CDLL, index_of: Callable[[Any], int]) -> dict[str, Any]:
    """Return `torch.accelerator`'s memory functions, with stand-ins on a torch that lacks them."""

    def memory_stats(device: Any = None) -> dict[str, int]:
        values = (ctypes.c_int64 * len(_KEYS))()
        library.sim_memory_stats(index_of(device), values)
        return dict(zip(_KEYS, values, strict=True))

    def statistic(key: str, device: Any = None) -> int:
        return memory_stats(device)[key]

    stand_ins = {
        "memory_stats": memory_stats,
        "memory_allocated": functools.partial(statistic, "allocated_bytes.all.current"),
        "max_memory_allocated": functools.partial(statistic, "allocated_bytes.all.peak"),
        "memory_reserved": functools.partial(statistic, "reserved_bytes.all.current"),
        "max_memory_reserved": functools.partial(statistic, "reserved_bytes.all.peak"),
        "empty_cache": lambda: library.sim_empty_cache(),
        "reset_peak_memory_stats": lambda device=None: library.sim_reset_peak_stats(),
        "reset_accumulated_memory_stats": lambda device=None: library.sim_reset_accumulated_stats(),
    }
    found = {name: getattr(torch.accelerator, name, ours) for name, ours in stand_ins.items()}
    if nested := getattr(torch._C, "_accelerator_getDeviceStats", None):  # as `torch.cuda` has
        found["memory_stats_as_nested_dict"] = lambda device=None: nested(index_of(device))
    return found
