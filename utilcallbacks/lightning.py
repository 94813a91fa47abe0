"""The callback for Lightning, under both of its import names."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from .integrations.lightning.base import Callback, without_trainer
from .integrations.lightning.frames import FitCall
from .integrations.lightning.spawn import Handover, end_on_errors
from .monitor.base import MonitorBase
from .monitor.options import OptionArguments
from .runtime.guard import Guard

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .engines.base import Engine
    from .monitor.run_monitor import RunMonitor
    from .reports.report import RunReport
    from .runtime.sites import Sources

__all__ = ["GPUMonitor"]

_HANDOVER = "the report for the parent process"


class GPUMonitor(MonitorBase, Callback):
    """Says in the log whether training runs on the GPU, how busy that is, and what holds it back.

    Example:
        monitor = GPUMonitor()
        Trainer(callbacks=[monitor]).fit(model)
        print(monitor.report.verdict.summary)

    Args:
        output_dir: each fit adds a JSONL record under it. By default no file is written.
        ignore: finding codes to drop.
        fail_on: finding codes, or "warning" for all, that raise `utilcallbacks.FindingError`.
        metrics: "core", "all" or "none": what goes to the loggers and `callback_metrics`.
        trace_ops: whether to look at op placement on a few steps.
        sample_interval: seconds between hardware readings.
        report_interval: seconds between interim lines in a long epoch.
        stall_timeout: seconds without a finished step before `stalled`. None derives it.
        verbose: False keeps warnings only.
    """

    def __init__(self, **options: "Unpack[OptionArguments]") -> None:
        self._set_up(options)
        self._awaits_start = self._is_placed = self._spawned = False
        self._handover = Handover()
        self._call: FitCall | None = None  # from a fit's set-up to its end

    @property
    def report(self) -> "RunReport | None":
        """The latest fit's report, also during it, after it failed, or from `ddp_spawn`."""
        self._report = self._handover.receive() or self._report
        return super().report

    def __getstate__(self) -> dict[str, Any]:
        return without_trainer(super().__getstate__()) | {"_call": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not self._is_in_other_run():
            self._call = FitCall()
            self._handover.receive()  # an earlier fit's, if nobody asked for it
            self._awaits_start = True
            self._is_placed = False
            self._report = None
            self._prepare("integrations.lightning.loop", "engines.torch.engine")

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._is_in_other_run():
            self._is_placed = True
            self._spawned = self._handover.is_needed(trainer)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        """torch announces a CPU fallback only once, which may be before the fit begins."""
        if self._options.trace_ops and not self._is_in_other_run():
            Guard().run("op tracing", _listen_early, pl_module, True)

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        Guard().run("op tracing", _listen_early, pl_module, False)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_in_other_run():
            return
        self._awaits_start = False
        engine = partial(_engine, [pl_module], trainer.optimizers, trainer.world_size == 1)
        if fit := self._begin("lightning", [pl_module], engine):
            from .integrations.lightning.loop import LightningLoop

            self._call = FitCall()
            self._loop = LightningLoop(fit, trainer, self._call)
            fit.guard.run("loop timing", self._loop.attach)
            fit.guard.run("loop timing", end_on_errors, fit, trainer)
            if self._loop.marks_steps:
                self._skip_step_hooks(unless_overridden_from=GPUMonitor)
            if trainer.fast_dev_run:
                fit.expect_steps(int(trainer.fast_dev_run))
            fit.start()
            if self._spawned:  # so that the parent has this fit's report even if it is killed
                fit.guard.run(_HANDOVER, self._handover.send, fit.report())

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if fit := self._own_fit():
            batches = trainer.num_training_batches
            fit.describe_input("train", lambda: trainer.train_dataloader, batches=batches)
            fit.epoch_begin(trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        if self._loop and not self._loop.marks_steps and self._own_fit():
            self._loop.step_begin(batch)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any
    ) -> None:
        if self._loop and not self._loop.marks_steps and (fit := self._own_fit()):
            fit.step_end(batch)

    on_validation_batch_start: Callable[..., None] = on_train_batch_start
    on_validation_batch_end: Callable[..., None] = on_train_batch_end

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if fit := self._own_fit():
            batches = sum(trainer.num_val_batches)
            fit.describe_input("validation", lambda: trainer.val_dataloaders, batches=batches)
            fit.validation_begin()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if fit := self._own_fit():
            fit.validation_end()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if fit := self._own_fit():
            self._loop.close_epoch()
            fit.say_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if fit := self._own_fit():
            fit.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._is_in_other_run():  # the user may catch it; if not, it reaches the fit too
            return
        if self._awaits_start:  # the set-up or the sanity check failed, perhaps for lack of memory
            self.on_sanity_check_end(trainer, pl_module)
            self._awaits_start = False
            placed = [pl_module] if self._is_placed else []
            self._begin("lightning", [pl_module], partial(_engine, placed, (), True))
        if self._fit:
            self._fit.finish(exception)
        self._call = None
        self._forget_trainer()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._is_in_other_run():
            return
        self._awaits_start = False
        self._call = None
        self._forget_trainer()
        if self._fit:
            self._fit.finish()

    def _is_in_other_run(self) -> bool:
        """A run that shares the callbacks and starts within the fit is its starter's time."""
        return self._call is not None and self._call.is_in_other_run()

    def _own_fit(self) -> "RunMonitor | None":
        return None if self._is_in_other_run() else self._fit

    def _keep(self, report: "RunReport") -> None:
        self._call = None
        if self._spawned and self._fit:
            self._fit.guard.run(_HANDOVER, self._handover.send, report)
        super()._keep(report)


def _listen_early(module: Any, listening: bool) -> None:
    from .engines.torch.tracing import early

    (early.listen if listening else early.stop)(module)


def _engine(modules: list[Any], optimizers: Any, alone: bool, sources: "Sources") -> "Engine":
    from .engines.torch.engine import TorchEngine

    return TorchEngine(modules, optimizers, sources, alone=alone)
