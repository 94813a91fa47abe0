"""Follows a Trainer's loop through its profiler, which is told of every hook and every fetch.

The names of the profiler's actions, and the logger connector, are Lightning's own business. What
is not recognised is left in the rest of the loop's time, and callbacks' hooks mark the steps.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ...monitor.base import MonitorBase
from ...monitor.run_monitor import RunMonitor
from ...records.base import Mode
from ...records.timing import PhaseKind
from ...runtime.patches import function_behind
from .frames import FitCall, callback_being_called
from .metrics import publish
from .profiler import ProfilerHooks

_STEP_HOOKS = (
    "training_step",
    "validation_step",
    "backward",
    "optimizer_step",
    "optimizer_zero_grad",
    "configure_gradient_clipping",
    "lr_scheduler_step",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_batch_start",
    "on_validation_batch_end",
    "transfer_batch_to_device",
    "on_save_checkpoint",
)
_BASES = ("Callback.", "ModelHooks.", "DataHooks.", "CheckpointHooks.", "LightningModule.")


class LightningLoop:
    """`close_epoch` runs before any callback's `on_train_epoch_end`, so all see the metrics."""

    def __init__(self, fit: RunMonitor, trainer: Any, call: FitCall) -> None:
        self.marks_steps = False  # otherwise the monitor's batch hooks have to
        self._fit = fit
        self._trainer = trainer
        # A run inside the fit may use the same Trainer or profiler, and so passes our wrappers.
        self._is_in_other_run = call.is_in_other_run
        self._batch: object = None
        self._began = False

    def attach(self) -> None:
        trainer = self._trainer
        wrap = self._fit.patches.wrap
        ProfilerHooks(self._learn).attach(trainer.profiler, self._fit.patches)
        for logger in trainer.loggers:
            site = self._fit.sources.definition(type(logger).log_metrics)
            timed = self._fit.timed("logging", name=type(logger).__name__, site=site)
            wrap(logger, "log_metrics", timed.around)
            wrap(logger, "save", timed.around)
        connector = getattr(trainer, "_logger_connector", None)
        if hasattr(connector, "on_batch_start") and hasattr(connector, "on_batch_end"):
            wrap(connector, "on_batch_start", self._on_batch_start)
            wrap(connector, "on_batch_end", self._on_batch_end)
            self.marks_steps = True

    def close_epoch(self) -> None:
        if self._fit.in_epoch and not self._is_in_other_run():
            publish(self._trainer, self._fit.epoch_end(), self._fit.guard)

    def step_begin(self, batch: object, counted: bool = True) -> None:
        """Until Lightning has `counted` the batch, it cannot say whether the optimizer steps."""
        fit = self._fit
        trainer = self._trainer
        mode = fit.timer.mode
        if not fit.in_epoch:  # a fit that resumes within an epoch has no start of it
            fit.epoch_begin(trainer.current_epoch)
        accumulates = counted and mode == "train" and trainer.accumulate_grad_batches > 1
        waits = accumulates and getattr(trainer.fit_loop, "_should_accumulate", bool)()
        fit.step_begin(mode, batch, not waits)

    def _on_batch_start(self, original: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
        original(batch, *args, **kwargs)
        if self._is_in_other_run():
            return
        began, self._began, self._batch = self._began, False, batch
        if not began:
            self.step_begin(batch)

    def _note_batch(self, original: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._batch = batch
        return original(batch, *args, **kwargs)

    def _begin_early(self) -> None:
        if self.marks_steps and not self._began and not self._is_in_other_run():
            self._began = True
            self.step_begin(self._batch, counted=False)

    def _on_batch_end(self, original: Any) -> None:
        original()
        if self._is_in_other_run():
            return
        batch, self._batch = self._batch, None
        self._fit.step_end(batch)

    def _on_exception(self) -> None:
        if not self._is_in_other_run():
            self._fit.finish(sys.exc_info()[1] or Exception())

    def _learn(self, action: str) -> AbstractContextManager[Any] | None:
        context = self._fit.guard.run("loop timing", self._context, action)
        if action.endswith(".on_train_epoch_end"):
            return _After(self.close_epoch, context or nullcontext())
        if action.endswith(".on_exception"):  # another callback's may raise before ours runs
            return _After(self._on_exception, context or nullcontext())
        return context

    def _context(self, action: str) -> AbstractContextManager[Any] | None:
        fit = self._fit
        (owner_name, _, hook) = action.rpartition(".")
        if hook in ("train_dataloader_next", "val_next"):
            return fit.fetching
        if hook == "save_checkpoint":
            return fit.timed("checkpoint", name="save_checkpoint")
        if hook == "batch_to_device":
            return fit.timed("transfer", None)
        owner = self._owner(owner_name)
        method = inspect.getattr_static(owner, hook, None)
        function = function_behind(method)
        if method is None or (function and function.__qualname__.startswith(_BASES)):
            return None
        if hook == "on_after_batch_transfer":  # augmentation on the device: the step begins here
            fit.patches.wrap(self._trainer.strategy, "batch_to_device", self._note_batch)
            return _After(self._begin_early, fit.timed("step", None))
        if hook in _STEP_HOOKS and not _is_a(owner, "Callback"):
            return None
        kind: PhaseKind = "checkpoint" if _is_a(owner, "Checkpoint") else "callback"
        within = hook.startswith(("on_validation_batch", "on_validation_epoch"))
        mode: Mode = "validation" if within else "train"
        return fit.timed(
            kind, mode, f"{type(owner).__name__}.{hook}", fit.sources.definition(function)
        )

    def _owner(self, name: str) -> object:
        trainer = self._trainer
        if name.startswith("[LightningModule]"):
            return trainer.lightning_module
        if name.startswith("[LightningDataModule]"):
            return trainer.datamodule
        callback = callback_being_called() if name.startswith("[Callback]") else None
        return None if isinstance(callback, MonitorBase) else callback


def _is_a(value: object, name: str) -> bool:
    """By name, since Lightning's two packages each have a class of their own."""
    return any(cls.__name__ == name for cls in type(value).__mro__)


class _After:
    """A context that calls something first."""

    def __init__(self, first: Callable[[], None], context: AbstractContextManager[Any]) -> None:
        self._first = first
        self._context = context

    def __enter__(self) -> None:
        self._first()
        self._context.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)
