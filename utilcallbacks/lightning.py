"""The monitor for Lightning. It works with both `lightning.pytorch` and `pytorch_lightning`."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, cast

from typing_extensions import override

from .integrations.lightning.callback import Callback, without_trainer
from .integrations.lightning.frames import RunCall
from .integrations.lightning.spawn import ReportFile
from .monitor.base import MonitorBase, NewRun
from .monitor.options import suggests_options
from .runtime.guard import Guard, Part

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.utilities.types import STEP_OUTPUT

    from .integrations.lightning.loop import LightningLoop
    from .records.events import Task
    from .reports.report import RunReport

__all__ = ["GPUMonitor"]


class GPUMonitor(MonitorBase["LightningLoop"], Callback):
    """A Lightning callback that logs whether training runs on the GPU, and what slows it down.

    Add it to a Trainer's callbacks, in any position. It watches `fit`, `validate`, `test` and
    `predict`. A fit's findings and verdict also go to its TensorBoard, W&B and MLflow loggers. In a
    distributed job, one rank logs for all.

    The log gets a first line that says where the weights are, a line for each epoch, and a verdict.
    A tensor or op on the CPU, a slow data loader or a needless sync gets one warning, with your
    line of code, its cost and a fix. The lines go to the `logging` logger "utilcallbacks", or to
    stderr if that has no handler. The monitor changes no result, and never waits for the GPU.

    Example:
        ```python
        from utilcallbacks.lightning import GPUMonitor

        monitor = GPUMonitor()
        Trainer(callbacks=[monitor]).fit(model)
        assert monitor.report.verdict.ran_on == "gpu"
        ```

    Args:
        output_dir: A folder in which each run writes a JSONL record, for `utilcallbacks.load` and
            `utilcallbacks report`. By default no file is written.
        ignore: A finding code, or several, to leave out. To leave one out for a single line, end
            that line with `# utilcallbacks: ignore[code]`.
        fail_on: A finding code, or several, that stop the run with `utilcallbacks.FindingError`.
            "warning" stands for every warning.
        metrics: What goes to the loggers and `callback_metrics` each epoch. "core" is the keys
            below, "all" adds power, percentiles and more, and "none" is nothing.
        trace_ops: Whether to trace a few steps, to see where each op runs.
        sample_interval: Seconds between readings of the GPU. A steady run takes fewer, where the
            driver keeps a history.
        report_interval: Seconds between progress lines in a long epoch. The first one comes after
            20 s at most.
        stall_timeout: Seconds without a finished step before the `stalled` warning. None means ten
            times the longest step so far, and at least 30.
        verbose: If False, only warnings and the monitor's own failures are logged.
        name: A label for the run in each line of the log and in the record, such as "fold 2".

    Metrics:
        - `gpu/util_pct`: The share of the time in which the GPU was busy.
        - `gpu/util_estimate_pct`: An estimate of utilization, only where the driver gives none.
        - `gpu/idle_pct`: The share of the time in which utilization was under 5%.
        - `gpu/mem_peak_mib`: The most GPU memory that tensors held.
        - `gpu/mem_peak_is_lower_bound`: 1 if the true peak may be higher. Most runs lack this key.
        - `gpu/mem_reserved_mib`: The most that the framework's allocator reserved.
        - `gpu/mem_device_mib`: The most that was in use on the whole GPU, as in `nvidia-smi`.
        - `gpu/weights_on_gpu_pct`, `gpu/ops_on_gpu_pct`: The share of weights, and of ops, there.
        - `gpu/step_ms`: The time that a step takes.
        - `gpu/input_wait_pct`: The share of the time that is spent waiting for batches.
        - `host/ram_mib`: The RAM of the process and its workers.

    Raises:
        TypeError: An option is unknown, or has the wrong type.
        ValueError: An option has an invalid value, such as an unknown finding code.
        FindingError: From `fit`, for a finding that `fail_on` names. Nothing else is raised
            into training: a part of the monitor that fails is turned off, and the log says so.
    """

    @suggests_options
    def __init__(
        self,
        *,
        output_dir: str | os.PathLike[str] | None = None,
        ignore: str | Iterable[str] = (),
        fail_on: str | Iterable[str] = (),
        metrics: Literal["core", "all", "none"] = "core",
        trace_ops: bool = True,
        sample_interval: float = 0.2,
        report_interval: float = 300,
        stall_timeout: float | None = None,
        verbose: bool = True,
        name: str | None = None,
    ) -> None:
        self._set_up(
            output_dir=output_dir,
            ignore=ignore,
            fail_on=fail_on,
            metrics=metrics,
            trace_ops=trace_ops,
            sample_interval=sample_interval,
            report_interval=report_interval,
            stall_timeout=stall_timeout,
            verbose=verbose,
            name=name,
        )
        self._call: RunCall | None = None  # from a run's set-up to its end
        self._task: Task = "fit"
        self._awaits_start = False
        self._weights_are_placed = False
        self._report_file = ReportFile()
        self._reports_to_parent = False

    @property
    @override
    def report(self) -> "RunReport | None":
        """The report of the latest run, or None before the first.

        It is also there during the run, after a failure, and in the parent process of `ddp_spawn`.
        Reading it changes nothing, and is safe on any thread.
        """
        return self._report_file.read() or super().report

    @override
    def __getstate__(self) -> dict[str, Any]:
        report = self._report_file.read() or self._report
        return without_trainer(super().__getstate__()) | {"_call": None, "_report": report}

    @override
    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if not self._is_in_other_run():
            self._task = cast("Task", getattr(stage, "value", stage))
            self._call = RunCall(self._task)
            self._reports = self.reports  # with a spawned run's, whose file goes now
            self._report_file.discard()
            self._report = None
            self._awaits_start = True
            self._weights_are_placed = False
            self._reports_to_parent = self._report_file.is_needed(trainer)
            self._import_early("integrations.lightning.loop")

    @override
    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if not self._is_in_other_run():
            self._weights_are_placed = True

    @override
    def on_sanity_check_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        # torch announces a CPU fallback only once, which may be before the fit begins.
        if self._options.trace_ops and not self._is_in_other_run():
            Guard().run(Part.OP_TRACING, _listen_for_fallbacks, pl_module, listen=True)

    @override
    def on_sanity_check_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        Guard().run(Part.OP_TRACING, _listen_for_fallbacks, pl_module, listen=False)

    @override
    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._begin(trainer, pl_module)

    @override
    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if loop := self._own_loop():
            batches = trainer.num_training_batches
            loop.run.describe_input("train", lambda: trainer.train_dataloader, batches=batches)
            loop.run.epoch_begin(trainer.current_epoch)

    @override
    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        if loop := self._loop_that_needs_hooks():
            loop.step_begin(batch)

    @override
    def on_train_batch_end(
        self,
        trainer: "Trainer",
        pl_module: "LightningModule",
        outputs: "STEP_OUTPUT",
        batch: Any,
        batch_idx: int,
    ) -> None:
        if loop := self._loop_that_needs_hooks():
            loop.run.step_end(batch)

    @override
    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        batches = sum(trainer.num_val_batches)
        if self._task == "validate":
            self._begin_pass(trainer, pl_module, lambda: trainer.val_dataloaders, batches)
        elif loop := self._own_loop():
            loop.run.describe_input("validation", lambda: trainer.val_dataloaders, batches=batches)
            loop.run.validation_begin()

    @override
    def on_validation_batch_start(
        self,
        trainer: "Trainer",
        pl_module: "LightningModule",
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if loop := self._loop_that_needs_hooks():
            loop.step_begin(batch)

    @override
    def on_validation_batch_end(
        self,
        trainer: "Trainer",
        pl_module: "LightningModule",
        outputs: "STEP_OUTPUT",
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if loop := self._loop_that_needs_hooks():
            loop.run.step_end(batch)

    @override
    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._task == "validate":
            self._end_pass()
        elif loop := self._own_loop():
            loop.close_validation()

    @override
    def on_test_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        batches = sum(trainer.num_test_batches)
        self._begin_pass(trainer, pl_module, lambda: trainer.test_dataloaders, batches)

    @override
    def on_test_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._end_pass()

    @override
    def on_predict_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        batches = sum(trainer.num_predict_batches)
        self._begin_pass(trainer, pl_module, lambda: trainer.predict_dataloaders, batches)

    @override
    def on_predict_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._end_pass()

    # Their steps begin and end as validation's do.
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    @override
    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if loop := self._own_loop():
            loop.close_epoch()
            loop.run.log_epoch()

    @override
    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if loop := self._own_loop():
            loop.run.finish()

    @override
    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        if self._is_in_other_run():  # the user may catch it; if not, it reaches the fit too
            return
        if self._awaits_start:  # the set-up or the sanity check failed, perhaps for lack of memory
            self.on_sanity_check_end(trainer, pl_module)
            self._awaits_start = False
            is_placed = self._weights_are_placed
            self._begin_run(partial(_begin_failed_run, pl_module, self._task, is_placed))
        if self._run:
            self._run.finish(exception)
        self._call = None
        self._forget_trainer()

    @override
    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if self._is_in_other_run():
            return
        self._awaits_start = False
        self._call = None
        self._forget_trainer()
        if self._run:
            self._run.finish()

    @override
    def _keep_report(self, report: "RunReport") -> None:
        self._call = None
        if self._reports_to_parent and self._run:
            self._run.attempt(Part.SPAWN_REPORT, self._report_file.write, report)
        super()._keep_report(report)

    def _begin(self, trainer: "Trainer", module: "LightningModule") -> "LightningLoop | None":
        if self._is_in_other_run():
            return None
        self._awaits_start = False
        call = RunCall(self._task)
        loop = self._begin_run(partial(_follow, trainer, module, self._task, call))
        if loop is None:
            return None
        self._call = call
        loop.run.attempt(Part.LOOP_TIMING, loop.attach)
        if loop.sees_steps:
            self._skip_step_hooks(unless_overridden_from=GPUMonitor)
        if trainer.fast_dev_run:
            loop.run.expect_steps(int(trainer.fast_dev_run))
        loop.run.start()
        if self._reports_to_parent:  # so that it has this run's report even if we are killed
            loop.run.attempt(Part.SPAWN_REPORT, self._report_file.write, loop.run.report())
        return loop

    def _begin_pass(
        self, trainer: "Trainer", module: "LightningModule", data: Callable[[], Any], batches: float
    ) -> None:
        """Begins the run of `validate`, `test` or `predict`, which is one pass over `data()`."""
        if loop := self._begin(trainer, module):
            loop.run.expect_steps(batches)
            loop.run.describe_input("train", data, batches=batches)
            loop.run.epoch_begin(0)

    def _end_pass(self) -> None:
        """With work still queued, leaves that to `teardown`. Lightning has waited by then."""
        if loop := self._own_loop():
            loop.run.epoch_steps_are_over()
            if not loop.run.gpu_has_work():
                loop.run.finish()

    def _is_in_other_run(self) -> bool:
        """Whether this hook is of a run that began within the fit, and shares its callbacks."""
        return self._call is not None and self._call.is_in_other_run()

    def _own_loop(self) -> "LightningLoop | None":
        return None if self._is_in_other_run() else self._loop

    def _loop_that_needs_hooks(self) -> "LightningLoop | None":
        """The loop, if it cannot see the steps by itself."""
        return self._own_loop() if self._loop and not self._loop.sees_steps else None


# These import the bulk of the package, so they run under the guard.


def _follow(
    trainer: "Trainer", module: "LightningModule", task: "Task", call: RunCall, new_run: NewRun
) -> "LightningLoop":
    from .integrations.lightning.loop import LightningLoop

    return LightningLoop(trainer, module, task, call, new_run)


def _begin_failed_run(
    module: "LightningModule", task: "Task", is_placed: bool, new_run: NewRun
) -> None:
    from .integrations.lightning.loop import begin_failed_run

    begin_failed_run(module, task, is_placed, new_run)


def _listen_for_fallbacks(module: "LightningModule", listen: bool) -> None:
    from .engines.torch.tracing import early

    if listen:
        early.listen(module)
    else:
        early.stop(module)
