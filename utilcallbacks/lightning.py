"""The callback for Lightning, under both of its import names."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from .adapters.extras import installed

_PACKAGES = installed(("lightning.pytorch", "pytorch_lightning"), "lightning", "lightning")

from .adapters.lightning_loop import LightningLoop  # noqa: E402
from .adapters.lightning_metrics import publish  # noqa: E402
from .adapters.lightning_spawn import Handover  # noqa: E402
from .lifecycle.monitor import Monitor  # noqa: E402
from .lifecycle.options import OptionArguments  # noqa: E402
from .probes.torch.engine import TorchEngine  # noqa: E402
from .reports.report import RunReport  # noqa: E402

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
    from typing_extensions import Unpack
else:
    _Callback = type("Callback", tuple(package.Callback for package in _PACKAGES), {})

__all__ = ["GPUMonitor"]

_HANDOVER = "the report for the parent process"


class GPUMonitor(Monitor, _Callback):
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
        self._awaits_start = self._spawned = False
        self._handover = Handover()

    @property
    def report(self) -> RunReport | None:
        """The latest fit's report, also during it, after it failed, or from `ddp_spawn`."""
        self._report = self._handover.receive() or self._report
        return super().report

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._awaits_start = True
        self._handover.receive()  # an earlier fit's, if nobody asked for it
        self._spawned = self._handover.is_needed(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._awaits_start = False
        engine = partial(
            TorchEngine, [pl_module], trainer.optimizers, alone=trainer.world_size == 1
        )
        if fit := self._begin("lightning", [pl_module], engine):
            self._loop = LightningLoop(fit, trainer, partial(self._close_epoch, trainer))
            fit.guard.run("loop timing", self._loop.attach)
            if trainer.fast_dev_run:
                fit.expect_steps(int(trainer.fast_dev_run))
            fit.start()
            if self._spawned:  # so that the parent has this fit's report even if it is killed
                fit.guard.run(_HANDOVER, self._handover.send, fit.report())

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if fit := self._fit:
            fit.describe_input("train", lambda: trainer.train_dataloader)
            fit.epoch_begin(trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        if self._loop and not self._loop.marks_steps:
            self._loop.step_begin(batch)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any
    ) -> None:
        if self._fit and not self._loop.marks_steps:
            self._fit.step_end(batch)

    on_validation_batch_start: Callable[..., None] = on_train_batch_start
    on_validation_batch_end: Callable[..., None] = on_train_batch_end

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if fit := self._fit:
            fit.describe_input("validation", lambda: trainer.val_dataloaders)
            fit.validation_begin()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.validation_end()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._close_epoch(trainer)
        if self._fit:
            self._fit.say_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._awaits_start:  # the sanity check failed, perhaps for lack of memory
            self._awaits_start = False
            self._begin("lightning", [pl_module], partial(TorchEngine, [pl_module], (), alone=True))
        if self._fit:
            self._fit.finish(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._awaits_start = False
        self.on_train_end(trainer, pl_module)

    def _keep(self, report: RunReport) -> None:
        if self._spawned and self._fit:
            self._fit.guard.run(_HANDOVER, self._handover.send, report)
        super()._keep(report)

    def _close_epoch(self, trainer: Any) -> None:
        if (fit := self._fit) and fit.in_epoch:
            publish(trainer, fit.epoch_end(), fit.guard)
