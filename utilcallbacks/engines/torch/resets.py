"""Tells the monitor when the user resets a peak counter, which would wipe out a peak."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...runtime.patches import Patches
from ..base import ResetListener
from .devices import module_of
from .private import peak_resets, set_compile_hook

_RESET = "reset_peak_memory_stats"


def watch_resets(devices: Sequence[Any], listener: ResetListener, patches: Patches) -> None:
    """Wrap the functions behind every `reset_peak_memory_stats`, until `patches` is undone."""
    resets = peak_resets()
    for module in {device.type: module_of(device) for device in devices}.values():
        reset = getattr(module, _RESET, None)
        if reset and not getattr(reset, "__module__", "").startswith("torch."):  # a plug-in's own
            resets.append((module, _RESET))
    for owner, name in resets:
        patches.wrap(owner, name, partial(_around_reset, listener))


def _around_reset(
    listener: ResetListener, reset: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Keep torch.compile out of the listener, as a compiled function may be the caller.

    It passes over this frame itself, which names no tensor and no module of torch.
    """
    compile_hook = set_compile_hook(None)
    try:
        return listener.around(reset, *args, **kwargs)
    finally:
        set_compile_hook(compile_hook)
