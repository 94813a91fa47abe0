"""Tells the monitor when the user resets a peak counter, which would wipe out a peak."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...runtime.patches import Patches
from ..base import ResetListener
from .private import peak_resets, set_compile_hook


def watch_resets(listener: ResetListener, patches: Patches) -> None:
    """Wrap the functions behind every `reset_peak_memory_stats`, until `patches` is undone."""
    for owner, name in peak_resets():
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
