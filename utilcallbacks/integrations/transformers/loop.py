"""Follows a Trainer's loop by wrapping its methods, for as long as one call lasts.

A callback's hooks do not show the batches, the wait for them, a checkpoint, or an error. The
wrappers sit on the instance, so they lie outside whatever a subclass overrides.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...distributed.torch import find_job
from ...engines.torch.engine import TorchEngine
from ...monitor.base import NewRun
from ...runtime.attributes import stored
from ...runtime.sites import Sources
from ..torch.loader_uploads import time_loader_uploads
from .frames import TrainerCall
from .framework import FRAMEWORK
from .hooks import time_hooks
from .loggers import TrainerLoggers

_Method = Callable[..., Any]

# An error that leaves one of these ends the Trainer's call. Old releases lack the first two.
_OUTERMOST = (
    "_run_epoch",
    "_finalize_training",
    "_evaluate",
    "_maybe_log_save_evaluate",
    "get_batch_samples",
    "training_step",
    "prediction_step",
    "compute_metrics",
)
# In training, these are called in each step.
_EACH_STEP = ("_maybe_log_save_evaluate", "get_batch_samples", "training_step")
_LAST_EVENT = {"fit": "on_train_end", "evaluate": "on_evaluate", "predict": "on_predict"}


class TrainerLoop:
    """Tells a `RunMonitor` of a Trainer's steps. With accumulation, a step is one micro-batch."""

    def __init__(self, call: TrainerCall, new_run: NewRun) -> None:
        self.call = call
        trainer = call.trainer
        sources = Sources(trainer.model)
        is_ddp = type(trainer.model_wrapped) is DistributedDataParallel  # it only renames layers
        self._models = [trainer.model if is_ddp else trainer.model_wrapped]
        self._optimizers = [trainer.optimizer] if call.task == "fit" else []
        engine = TorchEngine(self._models, self._optimizers, sources)
        in_job = trainer.args.world_size > 1
        self.run = new_run(
            framework=FRAMEWORK.name,
            engine=engine,
            sources=sources,
            task=call.task,
            find_job=lambda: find_job(engine.modules, engine.current_device) if in_job else None,
        )
        self._patches = self.run.patches()
        self._step_patches = self.run.step_patches()
        self._light = self.run.light_steps()
        self._loggers = TrainerLoggers(call, self.run)
        self._batch: object = None  # of the open step
        self._epoch = int(trainer.state.epoch or 0)  # the next one
        self._epoch_is_over = False
        self._is_resuming = call.task == "fit" and trainer.state.global_step > 0
        self._is_evaluating = call.task != "fit"
        self._in_prediction_step = False
        self._awaits_batch = False
        self._depth = 0  # of calls within `_finish_on_error`

    def attach(self, adds_metrics: bool) -> None:
        """Patches the Trainer and its callbacks until the run ends."""
        run = self.run
        trainer = self.call.trainer
        handler = trainer.callback_handler
        wrap = self._patches.wrap
        run.finish_when(self.call.is_over)
        run.excuse_stalls_while(self._finishes_no_step)
        self._step_patches.wrap(handler, "call_event", self._call_event)
        wrap(trainer, "prediction_step", self._prediction_step)
        time_loader_uploads(run)
        time_hooks(handler.callbacks, run, self._patches)
        if (compute := trainer.compute_metrics) is not None:
            phase = run.phase("callback", mode=None, name="compute_metrics", code=compute)
            wrap(trainer, "compute_metrics", phase.around)
        if self.call.task == "fit":
            self._attach_to_training(adds_metrics)
        # In light mode, the wrapper of a whole epoch is enough.
        in_each_step = self._step_patches if hasattr(trainer, "_run_epoch") else self._patches
        in_each_step.wrap(handler, "call_event", self._finish_on_error)
        for name in _OUTERMOST:
            if getattr(trainer, name, None) is not None:
                patches = in_each_step if name in _EACH_STEP else self._patches
                patches.wrap(trainer, name, self._finish_on_error)

    def start(self) -> None:
        """Starts the run. That of `evaluate` or `predict` starts after their first batch."""
        run = self.run
        state = self.call.trainer.state
        handler = self.call.trainer.callback_handler
        if self.call.task == "fit":
            accumulation = self.call.trainer.args.gradient_accumulation_steps
            run.describe_input(
                "train", lambda: handler.train_dataloader, steps_per_fetch=accumulation
            )
            run.start()
            run.expect_steps((state.max_steps - state.global_step) * accumulation)
        else:
            run.describe_input("train", lambda: handler.eval_dataloader)
            run.start()
            run.epoch_begin(0)

    def release(self) -> None:
        """Lets go of the script's objects. A run is full of cycles, which would keep them."""
        self.call.release()
        self._models.clear()
        self._optimizers.clear()
        self._batch = None

    def _attach_to_training(self, adds_metrics: bool) -> None:
        run = self.run
        trainer = self.call.trainer
        wrap = self._patches.wrap
        if adds_metrics:
            self._loggers.attach(self._patches)
        run.send_to(self._loggers)
        run.allow_light_mode(trainer.get_batch_samples)
        self._step_patches.wrap(trainer, "get_batch_samples", self._get_batch_samples)
        wrap(trainer.callback_handler, "on_epoch_end", self._on_epoch_end)
        wrap(trainer, "training_step", self._training_step)
        wrap(trainer, "_maybe_log_save_evaluate", self._log_save_evaluate)
        wrap(trainer, "evaluate", self._evaluate)
        wrap(trainer, "evaluation_loop", self._evaluation_loop)
        wrap(trainer, "_save_checkpoint", run.phase("checkpoint", name="Trainer").around)
        if not hasattr(trainer, "_run_epoch"):  # the optimizer's state may not fit in memory
            wrap(trainer.optimizer, "step", self._finish_on_error)

    def _call_event(self, original: _Method, event: str, /, *args: Any, **kwargs: Any) -> Any:
        """Runs around all the callbacks' hooks of one event, so their order does not matter."""
        run = self.run
        if event in ("on_evaluate", "on_predict"):
            self._stop_awaiting_batch()
        if run.in_phase():  # a callback has called the Trainer
            return original(event, *args, **kwargs)
        if event == _LAST_EVENT[self.call.task]:
            try:
                run.finish()  # while the integrations are still open
            finally:
                control = original(event, *args, **kwargs)
            return control
        if event == "on_epoch_begin":
            run.epoch_begin(self._epoch)
            self._epoch += 1
        control = original(event, *args, **kwargs)
        if event in ("on_substep_end", "on_step_end"):
            self._step_end()
        elif event == "on_prediction_step" and self._is_evaluating:
            self._step_end()
            self._await_batch(self.call.trainer.callback_handler.eval_dataloader)
        elif event == "on_epoch_end":
            self._epoch_is_over = True
        return control

    def _step_end(self) -> None:
        batch, self._batch = self._batch, None
        self.run.step_end(batch)

    def _finish_on_error(self, original: _Method, /, *args: Any, **kwargs: Any) -> Any:
        """Within another such call, the user's code may yet catch the error."""
        self._depth += 1
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            if self._depth == 1:
                self._batch = None  # `auto_find_batch_size` is about to need its memory
                self.run.finish_on(error)
            raise
        finally:
            self._depth -= 1

    def _finishes_no_step(self) -> bool:
        """Whether it skips the batches that a checkpoint has seen, or may be generating text."""
        generates = stored(self.call.trainer.args, "predict_with_generate")
        return self._is_resuming or bool(generates and self._in_prediction_step)

    # Training.

    def _get_batch_samples(
        self, original: _Method, /, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Only the fetches are input: the rest of it may wait for the GPU or for other ranks."""
        run = self.run
        phase = run.phase("loop", name="resuming") if self._is_resuming else run.fetching()
        timed = map(partial(phase.around, next), repeat(epoch_iterator))
        return original(timed, *args, **kwargs)

    def _training_step(
        self, original: _Method, /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._light.is_on and self._batch is not None:  # that one only accumulated
            self._light.count(self._batch)
        self._is_resuming = False
        self._batch = inputs
        # Padding counts too: leaving it out would mean reading the mask from the GPU.
        values = getattr(inputs, "data", inputs)  # a tokenizer's `BatchEncoding` holds a dict
        ids = dict.get(values, "input_ids") if isinstance(values, dict) else None
        if ids is not None and type(ids) is torch.Tensor:
            self._loggers.tokens += ids.numel()
        if not self._light.is_on:
            traceable = self.call.trainer.accelerator.sync_gradients
            self.run.step_begin("train", inputs, traceable)
        return original(model, inputs, *args, **kwargs)

    def _log_save_evaluate(self, original: _Method, /, *args: Any, **kwargs: Any) -> Any:
        """An epoch includes the evaluation and the checkpoint that follow it."""
        if self._light.is_on and self._batch is not None:  # no event has ended the step
            batch, self._batch = self._batch, None
            self._light.count(batch)
        self._loggers.is_due = True
        try:
            result = original(*args, **kwargs)
        finally:
            self._loggers.is_due = False
        if self._epoch_is_over:
            self._epoch_is_over = False
            self.run.epoch_end()
            self.run.log_epoch()
        return result

    def _on_epoch_end(self, original: _Method, /, *args: Any, **kwargs: Any) -> Any:
        """Leaves light mode, so that the event is seen."""
        if self._light.is_on and self._batch is not None:
            self._light.count(self._batch)
            self._batch = None
        self.run.leave_light_mode()
        return original(*args, **kwargs)

    # Evaluation.

    def _evaluate(self, original: _Method, /, *args: Any, **kwargs: Any) -> Any:
        """One that a callback or a step calls is a part of that."""
        if self._is_evaluating or self._batch is not None or self.run.in_phase():
            return original(*args, **kwargs)
        self._is_evaluating = True
        self.run.validation_begin()
        try:
            result = original(*args, **kwargs)
        finally:
            self._is_evaluating = False
        self.run.validation_end()
        return result

    def _evaluation_loop(
        self, original: _Method, /, dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_evaluating or self.run.in_phase():
            return original(dataloader, *args, **kwargs)
        self.run.describe_input("validation", lambda: dataloader)
        self._await_batch(None)
        try:
            return original(dataloader, *args, **kwargs)
        finally:
            self._stop_awaiting_batch()

    def _prediction_step(
        self, original: _Method, /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._stop_awaiting_batch()
        if self._is_evaluating and not self.run.in_phase():
            self._batch = inputs
            self.run.step_begin(self.run.mode(), inputs)
        self._in_prediction_step = True
        try:
            return original(model, inputs, *args, **kwargs)
        finally:
            self._in_prediction_step = False

    def _await_batch(self, loader: object) -> None:
        """The loop iterates over its loader itself, so the wait is the time until the next step."""
        if not stored(loader, "end_of_dataloader"):  # Accelerate sets it with the last batch
            self._awaits_batch = True
            self.run.fetching().__enter__()

    def _stop_awaiting_batch(self) -> None:
        if self._awaits_batch:
            self._awaits_batch = False
            self.run.fetching().__exit__()
