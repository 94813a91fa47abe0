"""Follows a Trainer's loop through its profiler, which is told of every hook and every fetch.

The names of the profiler's actions, and the logger connector, are Lightning's own business. What
is not recognised is left in the rest of the loop's time, and callbacks' hooks mark the steps.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

from ...distributed.torch import find_job
from ...engines.torch.engine import TorchEngine
from ...monitor.base import MonitorBase, NewRun
from ...monitor.run_monitor import UnknownError
from ...records.base import Mode
from ...records.events import Task
from ...records.timing import PhaseKind
from ...runtime.guard import Part
from ...runtime.patches import function_behind
from ...runtime.sites import Sources
from .callback_metrics import CallbackMetrics
from .classes import is_a
from .frames import RunCall, callback_being_called
from .framework import FRAMEWORK
from .loggers import TrainerLoggers
from .profiler import ProfilerHooks
from .spawn import is_spawned

# A module's own hooks of these names are part of the step.
_STEP_HOOKS = (
    "training_step",
    "validation_step",
    "test_step",
    "predict_step",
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
    "on_test_batch_start",
    "on_test_batch_end",
    "on_predict_batch_start",
    "on_predict_batch_end",
    "transfer_batch_to_device",
    "on_save_checkpoint",
)
_BASES = ("Callback.", "ModelHooks.", "DataHooks.", "CheckpointHooks.", "LightningModule.")
# A callback's hooks of these names run in each step of training.
_EACH_STEP = ("on_train_batch_", "on_before_", "on_after_backward")
_FIT_LOOP_METHODS = ("on_advance_start", "advance", "on_advance_end")
_FETCHES = ("train_dataloader_next", "val_next", "test_next", "predict_next")


def begin_failed_run(module: Any, task: Task, is_placed: bool, new_run: NewRun) -> None:
    """Makes the run of a call whose set-up failed. Weights are read only if they were placed."""
    sources = Sources(module)
    engine = TorchEngine([module] if is_placed else [], (), sources)
    new_run(framework=FRAMEWORK.name, engine=engine, sources=sources, task=task)


class LightningLoop:
    """Tells a `RunMonitor` of a Trainer's steps, and times the hooks, loggers and checkpoints.

    Attributes:
        sees_steps: whether it sees each step begin and end. If not, the callback's hooks say so.
    """

    def __init__(
        self, trainer: Any, module: Any, task: Task, call: RunCall, new_run: NewRun
    ) -> None:
        sources = Sources(module)
        engine = TorchEngine([module], trainer.optimizers if task == "fit" else (), sources)
        # A Trainer with one device is on its own, even in a process that is a rank of a job.
        in_job = trainer.world_size > 1
        self.run = new_run(
            framework=FRAMEWORK.name,
            engine=engine,
            sources=sources,
            task=task,
            find_job=lambda: find_job(engine.modules, engine.current_device) if in_job else None,
        )
        self.sees_steps = False
        self._trainer = trainer
        self._patches = self.run.patches()
        self._step_patches = self.run.step_patches()
        self._light = self.run.light_steps()
        # The frame that loops over this fit's batches spares each step a walk up the stack.
        self._epoch_loop_frame: FrameType | None = None
        self._in_epoch_loop = False
        # A run inside the fit may use the same Trainer or profiler, and so passes our wrappers.
        self._is_in_other_run = call.is_in_other_run
        self._task = task
        self._loggers = TrainerLoggers(trainer, self.run)
        self._callback_metrics = CallbackMetrics(trainer, self.run)
        self._saving = self.run.phase("checkpoint", name="save_checkpoint")
        self._batch: object = None
        self._began_early = False

    def attach(self) -> None:
        """Patches the Trainer's profiler, loggers and logger connector until the run ends."""
        trainer = self._trainer
        wrap = self._patches.wrap
        ProfilerHooks(self._context_of).attach(trainer.profiler, self._step_patches)
        for logger in trainer.loggers:
            kind = type(logger)
            phase = self.run.phase("logging", name=kind.__name__, code=kind.log_metrics)
            wrap(logger, "log_metrics", phase.around)
            wrap(logger, "save", phase.around)
        connector = getattr(trainer, "_logger_connector", None)
        marks_steps = hasattr(connector, "on_batch_start") and hasattr(connector, "on_batch_end")
        if marks_steps and self._task != "predict":
            wrap(connector, "on_batch_start", self._on_batch_start)
            wrap(connector, "on_batch_end", self._on_batch_end)
            self.sees_steps = True
        if self._task == "fit":
            self.run.send_to(self._loggers)
            self._loggers.attach(self._patches)
            self._callback_metrics.attach(self._patches)
            if self.sees_steps and not self._callback_metrics.needs_each_step:
                self._allow_light_mode()
        # In a spawned process Lightning calls no `on_exception`: it leaves that to the parent.
        for name in _FIT_LOOP_METHODS if is_spawned(trainer) else ():
            if hasattr(trainer.fit_loop, name):
                wrap(trainer.fit_loop, name, self._call_and_finish_on_error)

    def close_epoch(self) -> None:
        """Hands over the metrics. It runs before any `on_train_epoch_end`, so all see them."""
        if self.run.in_epoch() and not self._is_in_other_run():
            metrics = self.run.epoch_end()
            self._callback_metrics.set(metrics)
            self._loggers.log_epoch(metrics)

    def close_validation(self) -> None:
        """Ends a fit's validation before any `on_validation_end`, so that all see the metrics."""
        if self.run.mode() == "validation" and not self._is_in_other_run():
            self.run.validation_end()
            self._callback_metrics.after_validation()

    def step_begin(self, batch: object, counted: bool = True) -> None:
        """Begins a step. Until Lightning has `counted` its batch, it may or may not accumulate."""
        run = self.run
        trainer = self._trainer
        mode = run.mode()
        if not run.in_epoch():  # a fit that resumes within an epoch has no start of it
            run.epoch_begin(trainer.current_epoch)
        trains = mode == "train" and self._task == "fit"
        if trains:
            self._callback_metrics.before_step()
        accumulates = counted and trains and trainer.accumulate_grad_batches > 1
        skips_optimizer = accumulates and getattr(trainer.fit_loop, "_should_accumulate", bool)()
        run.step_begin(mode, batch, traceable=not skips_optimizer)

    def _allow_light_mode(self) -> None:
        """It suspends the profiler's hooks, so other wrappers see to what is not in each step."""
        fit_loop = self._trainer.fit_loop
        fetcher = getattr(fit_loop, "_data_fetcher", None)
        val_loop = getattr(fit_loop.epoch_loop, "val_loop", None)
        if fetcher is not None and hasattr(fit_loop, "advance") and hasattr(val_loop, "run"):
            self._patches.wrap(fit_loop, "advance", self._around_epoch)
            self._patches.wrap(val_loop, "run", self._before_validation)
            self._patches.wrap(self._trainer, "save_checkpoint", self._save_checkpoint)
            self.run.allow_light_mode(type(fetcher).__next__)

    def _around_epoch(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        was_in_epoch_loop, self._in_epoch_loop = self._in_epoch_loop, True
        failed = True
        try:
            result = original(*args, **kwargs)
            failed = False
            return result
        finally:
            self._in_epoch_loop = was_in_epoch_loop
            self._epoch_loop_frame = None
            self.run.leave_light_mode(failed)

    def _before_validation(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.run.leave_light_mode()
        return original(*args, **kwargs)

    def _save_checkpoint(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._saving if self._light.is_on else nullcontext():
            return original(*args, **kwargs)

    def _on_batch_start(self, original: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
        original(batch, *args, **kwargs)
        if self._light.is_on:
            self._batch = batch
            return
        if sys._getframe(2) is not self._epoch_loop_frame and self._is_in_other_run():
            return
        began_early, self._began_early = self._began_early, False
        self._batch = batch
        if not began_early:
            self.step_begin(batch)

    def _note_batch(self, original: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._batch = batch
        return original(batch, *args, **kwargs)

    def _begin_early(self) -> None:
        if self.sees_steps and not self._began_early and not self._is_in_other_run():
            self._began_early = True
            self.step_begin(self._batch, counted=False)

    def _on_batch_end(self, original: Any) -> None:
        original()
        if sys._getframe(2) is not self._epoch_loop_frame:
            if self._is_in_other_run():
                return
            if self._in_epoch_loop and self.run.mode() == "train":
                self._epoch_loop_frame = sys._getframe(2)
        batch, self._batch = self._batch, None
        end_step = self._light.count if self._light.is_on else self.run.step_end
        end_step(batch)

    def _on_exception(self) -> None:
        if not self._is_in_other_run():
            self.run.finish(sys.exc_info()[1] or UnknownError())

    def _call_and_finish_on_error(
        self, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            self.run.finish_on(error)
            raise

    def _context_of(self, action: str) -> AbstractContextManager[Any] | None:
        """The context for one of the profiler's actions, such as "[Callback]Timer.on_train_end"."""
        context = self.run.attempt(Part.LOOP_TIMING, self._phase_of, action)
        if action.endswith(".on_train_epoch_end"):
            return _CallFirst(self.close_epoch, context or nullcontext())
        if action.endswith(".on_validation_end"):
            return _CallFirst(self.close_validation, context or nullcontext())
        if action.endswith(".on_exception"):  # another callback's may raise before ours runs
            return _CallFirst(self._on_exception, context or nullcontext())
        return context

    def _phase_of(self, action: str) -> AbstractContextManager[Any] | None:
        """The phase that an action is timed as, or None if it is no phase of its own."""
        run = self.run
        (owner_name, _, hook) = action.rpartition(".")
        if hook in _FETCHES:
            return run.fetching()
        if hook == "save_checkpoint":
            return self._saving
        if hook == "batch_to_device":
            return run.phase("transfer", mode=None)
        owner = self._owner(owner_name)
        method = inspect.getattr_static(owner, hook, None)
        function = function_behind(method)
        if method is None or (function and function.__qualname__.startswith(_BASES)):
            return None
        if hook == "on_after_batch_transfer":  # augmentation on the device: the step begins here
            self._step_patches.wrap(self._trainer.strategy, "batch_to_device", self._note_batch)
            return _CallFirst(self._begin_early, run.phase("step", mode=None))
        if hook in _STEP_HOOKS and not is_a(owner, "Callback"):
            return None
        kind: PhaseKind = "checkpoint" if is_a(owner, "Checkpoint") else "callback"
        title = f"{type(owner).__name__}.{hook}"
        if hook.startswith(_EACH_STEP):
            return run.step_phase(kind, title, function)
        within = hook.startswith(("on_validation_batch", "on_validation_epoch"))
        mode: Mode = "validation" if within and self._task == "fit" else "train"
        return run.phase(kind, mode, title, function)

    def _owner(self, name: str) -> object:
        """The module, data module or callback whose hook an action is. None for a monitor."""
        trainer = self._trainer
        if name.startswith("[LightningModule]"):
            return trainer.lightning_module
        if name.startswith("[LightningDataModule]"):
            return trainer.datamodule
        callback = callback_being_called() if name.startswith("[Callback]") else None
        return None if isinstance(callback, MonitorBase) else callback


class _CallFirst:
    """A context that calls something first."""

    def __init__(self, first: Callable[[], None], context: AbstractContextManager[Any]) -> None:
        self._first = first
        self._context = context

    def __enter__(self) -> None:
        self._first()
        self._context.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)
