"""The monitor for a hand-written PyTorch loop."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from typing_extensions import Self, override

from .integrations.extras import installed
from .integrations.torch.batches import Batches
from .monitor.base import MonitorBase, NewRun
from .monitor.options import suggests_options
from .outputs.console import Console
from .runtime.finalizers import delays_interrupts, raise_held

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

    from .integrations.torch.loop import HandLoop

installed(("torch",), "torch", "torch")

__all__ = ["GPUMonitor"]

_Batch = TypeVar("_Batch")


class GPUMonitor(MonitorBase["HandLoop"]):
    """Logs whether training runs on the GPU, how busy the GPU is, and what holds it back.

    The log gets a first line that says where the weights are, a line for each epoch, and a verdict.
    A tensor or op on the CPU, a slow loader or a needless sync gets one warning, with your line of
    code, its cost and a fix. The lines go through the `logging` logger "utilcallbacks", or to
    stderr if that has no handler. The monitor changes no result, and never waits for the GPU.

    Put the loop in a `with` block, and wrap its loaders. Each block is one fit. The weights are
    first looked at when a loader is iterated, so the model may be moved within the block.
    `report` has the result, for use in code.

    Example:
        with GPUMonitor(model, optimizer) as monitor:
            for _ in range(epochs):
                for batch in monitor.epoch(train_loader):
                    ...
                for batch in monitor.validation(validation_loader):
                    ...
        assert monitor.report.verdict.ran_on == "gpu"

    On a simulated GPU, that logs lines like these, here cut short:

        utilcallbacks: training on sim:0 (Simulated GPU, 8.0 GiB), with all 26.1 k weights there
        utilcallbacks: epoch 0 | GPU 100% | peak 514.4 KiB of 8.0 GiB | ... | 20 ms/step, input 3%
        utilcallbacks: verdict: ran on the GPU (100% of weights and 100% of ops there). ...

    Args:
        model: a module, or a list or dict of them.
        optimizer: an optimizer, or a list or dict of them. Without one, its state is not checked.
        output_dir: a folder under which each fit adds a JSONL record, for `utilcallbacks.load`
            and `utilcallbacks report`. By default no file is written.
        ignore: a finding code, or several, to drop. To drop one for a single line, end that line
            with `# utilcallbacks: ignore[code]`. By default nothing is dropped.
        fail_on: a finding code, or several, that stop the fit with `utilcallbacks.FindingError`.
            "warning" stands for every warning. By default nothing does.
        metrics: what `report.epochs` has for each epoch. "all" adds power, percentiles and more
            to the keys below. Defaults to "core".
        trace_ops: whether to look at where each op runs, in a few steps. Defaults to True.
        sample_interval: seconds between readings of the GPU. Defaults to 0.2.
        report_interval: seconds between interim figures in a long epoch. Defaults to 300. The
            first come after 20 s at most.
        stall_timeout: seconds without a finished step before the `stalled` warning. The default,
            None, is ten times the longest step so far, and at least 30.
        verbose: False logs only warnings and the monitor's own failures. Defaults to True.
        name: a label for the run in each line of the log and in the record, such as "fold 2".
            By default it has none.

    Metrics:
        `gpu/util_pct`, `gpu/idle_pct`: the share of time in which the GPU was busy, and under 5%.
        `gpu/mem_peak_mib`, `gpu/mem_reserved_mib`, `gpu/mem_device_mib`: the most that tensors
            held, that the allocator took, and that nvidia-smi showed.
        `gpu/weights_on_gpu_pct`, `gpu/ops_on_gpu_pct`: the share of weights and of ops on the GPU.
        `gpu/step_ms`, `gpu/input_wait_pct`: a step's time, and the share spent getting batches.
        `host/ram_mib`: the RAM of the process and its workers.

    Raises:
        TypeError, ValueError: from the constructor, for a wrong option.
        utilcallbacks.FindingError: from the loop, for a finding that `fail_on` names. Nothing else
            is raised into training: a part of the monitor that fails is turned off, and says so.
    """

    @suggests_options
    def __init__(
        self,
        model: "Module | Sequence[Module] | Mapping[str, Module]",
        optimizer: "Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer] | None" = None,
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
        from .integrations.torch.models import Models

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
        self._models = Models(model, optimizer)
        self._entered_by: tuple[int, int] | None = None  # the process and the thread
        # Unlike `_loop` it outlasts the fit, as it may hold a `FindingError` still to be raised.
        self._block_loop: HandLoop | None = None
        self._awaits_start = False
        self._has_logged_unwatched = False

    def __enter__(self) -> Self:
        if self._entered_by:
            raise RuntimeError("This GPUMonitor is already in a `with` block.")
        self._import_early("integrations.torch.loop")
        self._report = None
        self._awaits_start = True
        self._entered_by = _caller()
        return self

    @delays_interrupts  # a `break` out of the last loop leads straight here
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if self._awaits_start:  # no loader was iterated, perhaps for lack of memory
                self._start(failed=error is not None)
            self._close(error)
        except BaseException as interruption:
            self._close(interruption)
            raise
        finally:
            self._entered_by = None
            self._block_loop = None
            raise_held()

    @override
    def __getstate__(self) -> dict[str, Any]:
        idle = {"_entered_by": None, "_block_loop": None, "_awaits_start": False}
        return super().__getstate__() | idle

    def epoch(self, loader: Iterable[_Batch]) -> Batches[_Batch]:
        """Returns the loader's batches, unchanged. Each pass is an epoch, and each batch a step.

        A pass under `torch.no_grad()`, or over another loader in eval mode, counts as validation.
        """
        return Batches(self, loader, validation=False)

    def validation(self, loader: Iterable[_Batch]) -> Batches[_Batch]:
        """Returns the loader's batches, unchanged, as validation: between epochs, or within one."""
        return Batches(self, loader, validation=True)

    def _watching_loop(self) -> "HandLoop | None":
        """The loop, if it watches a pass that begins now. May raise `FindingError`."""
        if self._entered_by != _caller():
            if not self._has_logged_unwatched:
                self._has_logged_unwatched = True
                Console().log(
                    "a loader is iterated outside the monitor's `with` block, or on another "
                    "thread, so its steps are not seen"
                )
            return None
        if self._awaits_start:
            self._start()
        return self._block_loop

    def _start(self, failed: bool = False) -> None:
        self._awaits_start = False
        if (loop := self._begin_run(self._follow)) and not failed:
            self._block_loop = loop
            loop.start()

    def _follow(self, new_run: NewRun) -> "HandLoop":
        """Imports the bulk of the package, so it runs under the guard."""
        from .integrations.torch.loop import HandLoop

        return HandLoop(self._models, new_run)

    def _close(self, error: BaseException | None) -> None:
        """Ends the fit. It may run twice. Without an `error`, it may raise `FindingError`."""
        if self._block_loop:
            self._block_loop.close(failed=error is not None)
        self._models.release()
        if self._run:
            self._run.finish(error)


def _caller() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
