"""Times the hooks of a Trainer's other callbacks, each as a phase of its own."""

from collections.abc import Iterable

from transformers import DefaultFlowCallback, TrainerCallback

from ...monitor.base import MonitorBase
from ...monitor.run_monitor import RunMonitor
from ...runtime.attributes import stored
from ...runtime.patches import Patches, function_behind

_HOOKS = {name: hook for name, hook in vars(TrainerCallback).items() if name.startswith("on_")}


def time_hooks(callbacks: Iterable[object], run: RunMonitor, patches: Patches) -> None:
    """A hook that a callback leaves as `TrainerCallback` has it does nothing, and is not timed."""
    for callback in callbacks:
        if isinstance(callback, MonitorBase) or type(callback) is DefaultFlowCallback:
            continue
        for name, default in _HOOKS.items():
            hook = function_behind(stored(callback, name) or getattr(type(callback), name, None))
            if hook not in (None, default):
                phase = run.phase(
                    "logging" if name == "on_log" else "callback",
                    mode=None if name == "on_prediction_step" else "train",
                    name=f"{type(callback).__name__}.{name}",
                    code=hook,
                )
                patches.wrap(callback, name, phase.around)
