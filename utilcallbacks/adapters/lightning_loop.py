"""Follows a Trainer's loop through its profiler, which is told of every hook and every fetch.

The names of the profiler's actions, and the logger connector, are Lightning's own business. What
is not recognised is left in the rest of the loop's time, and callbacks' hooks mark the steps.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ..lifecycle.fit import Fit
from ..lifecycle.monitor import Monitor
from ..records.base import Mode
from ..records.timing import PhaseKind
from .lightning_metrics import publish


class _Untimed:
    """A context whose methods are a builtin that takes anything and gives "": no Python runs."""

    __enter__ = __exit__ = staticmethod("".format)


class _Actions(dict[str, AbstractContextManager[Any]]):
    def __init__(self, learn: Callable[[str], AbstractContextManager[Any]]) -> None:
        self._learn = learn

    def __missing__(self, action: str) -> AbstractContextManager[Any]:
        self[action] = context = self._learn(action)
        return context


_UNTIMED: Any = _Untimed()
_STEP_HOOKS = (
    "training_step", "validation_step", "backward", "optimizer_step", "optimizer_zero_grad",
    "configure_gradient_clipping", "lr_scheduler_step", "on_before_backward", "on_after_backward",
    "on_before_optimizer_step", "on_before_zero_grad", "on_train_batch_start",
    "on_train_batch_end", "on_validation_batch_start", "on_validation_batch_end",
    "transfer_batch_to_device", "on_save_checkpoint",
)  # fmt: skip
_BASES = ("Callback.", "ModelHooks.", "DataHooks.", "CheckpointHooks.", "LightningModule.")


class LightningLoop:
    """`close_epoch` runs before any callback's `on_train_epoch_end`, so all see the metrics."""

    def __init__(self, fit: Fit, trainer: Any) -> None:
        self.marks_steps = False  # otherwise the monitor's batch hooks have to
        self._fit, self._trainer = fit, trainer
        self._actions = _Actions(self._learn)
        self._batch: object = None
        self._began = False

    def attach(self) -> None:
        trainer, wrap = self._trainer, self._fit.patches.wrap
        profiler = trainer.profiler
        wrap(profiler, "start", self._start)
        wrap(profiler, "stop", self._stop)
        if type(profiler).__name__ == "PassThroughProfiler":
            if "profile" in vars(profiler):  # another monitor's, which bypasses `start` and `stop`
                wrap(profiler, "profile", self._profile_too)
            else:  # quicker than the idle profiler's own, which pays for much of what we add
                self._fit.patches.replace(profiler, "profile", self._actions.__getitem__)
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
        if self._fit.in_epoch:
            publish(self._trainer, self._fit.epoch_end(), self._fit.guard)

    def step_begin(self, batch: object, counted: bool = True) -> None:
        """Until Lightning has `counted` the batch, it cannot say whether the optimizer steps."""
        fit, trainer = self._fit, self._trainer
        mode = fit.clock.mode
        if not fit.in_epoch:  # a fit that resumes within an epoch has no start of it
            fit.epoch_begin(trainer.current_epoch)
        accumulates = counted and mode == "train" and trainer.accumulate_grad_batches > 1
        waits = accumulates and getattr(trainer.fit_loop, "_should_accumulate", bool)()
        fit.step_begin(mode, batch, not waits)

    def _on_batch_start(self, original: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
        original(batch, *args, **kwargs)
        began, self._began, self._batch = self._began, False, batch
        if not began:
            self.step_begin(batch)

    def _note_batch(self, original: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._batch = batch
        return original(batch, *args, **kwargs)

    def _begin_early(self) -> None:
        if self.marks_steps and not self._began:
            self._began = True
            self.step_begin(self._batch, counted=False)

    def _on_batch_end(self, original: Any) -> None:
        original()
        batch, self._batch = self._batch, None
        self._fit.step_end(batch)

    @contextmanager
    def _profile_too(self, original: Any, action_name: str) -> Iterator[None]:
        with original(action_name), self._actions[action_name]:
            yield

    def _start(self, original: Any, action_name: str) -> None:
        original(action_name)
        self._actions[action_name].__enter__()

    def _stop(self, original: Any, action_name: str) -> None:
        self._actions[action_name].__exit__(None, None, None)
        original(action_name)

    def _learn(self, action: str) -> AbstractContextManager[Any]:
        context = self._fit.guard.run("loop timing", self._context, action) or _UNTIMED
        if action.endswith(".on_train_epoch_end"):
            context = _After(self.close_epoch, context)
        elif action.endswith(".on_exception"):  # another callback's may raise before ours runs
            context = _After(lambda: self._fit.finish(sys.exc_info()[1] or Exception()), context)
        return context

    def _context(self, action: str) -> AbstractContextManager[Any] | None:
        fit, (owner_name, _, hook) = self._fit, action.rpartition(".")
        if hook in ("train_dataloader_next", "val_next"):
            return fit.fetching
        if hook == "save_checkpoint":
            return fit.timed("checkpoint", name="save_checkpoint")
        if hook == "batch_to_device":
            return fit.timed("transfer", None)
        owner = self._owner(owner_name)
        function = getattr(owner, hook, None)
        if function is None or getattr(function, "__qualname__", "").startswith(_BASES):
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
        named = (cb for cb in trainer.callbacks if name == f"[Callback]{cb.state_key}")
        return next((callback for callback in named if not isinstance(callback, Monitor)), None)


def _is_a(value: object, name: str) -> bool:
    """By name, since Lightning's two packages each have a class of their own."""
    return any(cls.__name__ == name for cls in type(value).__mro__)


class _After:
    """A context that calls something first."""

    def __init__(self, first: Callable[[], None], context: AbstractContextManager[Any]) -> None:
        self._first, self._context = first, context

    def __enter__(self) -> None:
        self._first()
        self._context.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)
