"""Times the hooks of a Trainer's other callbacks, each as a phase of its own."""

from collections.abc import Iterable

from transformers import DefaultFlowCallback, TrainerCallback

from ...monitor.base import MonitorBase
from ...monitor.run_monitor import RunMonitor
from ...runtime.attributes import stored
from ...runtime.patches import Patches, function_behind

_HOOKS = {name: hook for name, hook in vars(TrainerCallback).items() if name.startswith("on_")}
_EACH_STEP = (
    "on_step_begin",
    "on_pre_optimizer_step",
    "on_optimizer_step",
    "on_substep_end",
    "on_step_end",
)


def time_hooks(callbacks: Iterable[object], run: RunMonitor, patches: Patches) -> None:
    """A hook that a callback leaves as `TrainerCallback` has it does nothing, and is not timed."""
    step_patches = run.step_patches()
    for callback in callbacks:
        if isinstance(callback, MonitorBase) or type(callback) is DefaultFlowCallback:
            continue
        for name, default in _HOOKS.items():
            hook = function_behind(stored(callback, name) or getattr(type(callback), name, None))
            if hook in (None, default):
                continue
            title = f"{type(callback).__name__}.{name}"
            if name in _EACH_STEP:
                step_patches.wrap(callback, name, run.step_phase("callback", title, hook).around)
            else:
                phase = run.phase(
                    "logging" if name == "on_log" else "callback",
                    mode=None if name == "on_prediction_step" else "train",
                    name=title,
                    code=hook,
                )
                patches.wrap(callback, name, phase.around)
