"""The monitor for a hand-written PyTorch loop."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

from typing_extensions import Self, override

from .integrations.extras import installed
from .integrations.passes.block import BlockMonitor
from .monitor.base import NewRun
from .monitor.options import suggests_options

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

    from .integrations.passes.loop import PassLoop
    from .integrations.torch.discovery import Discovery, Evidence
    from .integrations.torch.loop import HandLoop

installed(("torch",), "torch", "torch")

__all__ = ["GPUMonitor"]


class GPUMonitor(BlockMonitor):
    """Logs whether your own PyTorch loop runs on the GPU, and what slows it down.

    Put the loop in a `with` block, and wrap its data loaders. Each block is one run, and prints its
    verdict as it ends. You can move the model to the GPU inside the block, until the loop begins.

    If no loader is wrapped, the monitor finds the loop by its DataLoaders and its optimizer's
    steps. A pass under `torch.no_grad()`, or over another loader in eval mode, counts as
    validation.

    The log gets a first line that says where the weights are, a line for each epoch, and a verdict.
    A tensor or op on the CPU, a slow data loader or a needless sync gets one warning, with your
    line of code, its cost and a fix. The lines go to the `logging` logger "utilcallbacks", or to
    stderr if that has no handler. The monitor changes no result, and never waits for the GPU.

    Example:
        ```python
        from utilcallbacks.torch import GPUMonitor

        with GPUMonitor(model, optimizer) as monitor:
            for _ in range(epochs):
                for batch in monitor.epoch(train_loader):
                    ...
                for batch in monitor.validation(validation_loader):
                    ...
        assert monitor.report.verdict.ran_on == "gpu"
        ```

    Args:
        model: A module, or a list or dict of them. A dict's keys name them in findings.
        optimizer: An optimizer, or a list or dict of them. Without one, its state is not checked.
        log: A function that is called with the metrics, as a dict of floats, after each epoch and
            with each progress line. It can be `wandb.log`, `accelerator.log`, `fabric.log_dict` or
            `print`. In a distributed job, only the rank that writes the log calls it.
        output_dir: A folder in which each run writes a JSONL record, for `utilcallbacks.load` and
            `utilcallbacks report`. By default no file is written.
        ignore: A finding code, or several, to leave out. To leave one out for a single line, end
            that line with `# utilcallbacks: ignore[code]`.
        fail_on: A finding code, or several, that stop the run with `utilcallbacks.FindingError`.
            "warning" stands for every warning.
        metrics: What `log` and `report.epochs` get. "core" is the keys below, and "all" adds power,
            percentiles and more. With "none", `log` is not called.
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
        FindingError: From the loop, for a finding that `fail_on` names. Nothing else is raised
            into training: a part of the monitor that fails is turned off, and the log says so.
    """

    _imports = ("integrations.torch.loop", "integrations.torch.discovery")

    @suggests_options
    def __init__(
        self,
        model: "Module | Sequence[Module] | Mapping[str, Module]",
        optimizer: "Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer] | None" = None,
        *,
        log: Callable[[dict[str, float]], object] | None = None,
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
            log=log,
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
        self._discovery: Discovery | None = None  # until a wrapped loader is iterated

    @override
    def __enter__(self) -> Self:
        from .integrations.torch.discovery import Discovery

        super().__enter__()
        try:
            self._discovery = Discovery(self)
            self._discovery.start()
            if self._models.are_on_gpu:  # it is to be read even if no loop is ever found
                self._start()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    @override
    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_discovery": None}

    @override
    def _watching_loop(self) -> "PassLoop | None":
        if self._discovery and self._discovery.thread == threading.get_ident():
            self._stop_discovery()
            if (loop := self._found_loop()) and loop.lacks_input:
                self._end_found()
        return super()._watching_loop()

    @override
    def _follow(self, new_run: NewRun) -> "HandLoop":
        from .integrations.torch.loop import HandLoop

        return HandLoop(self._models, new_run)

    @override
    def _release(self) -> None:
        self._stop_discovery()
        self._models.release()

    def _stop_discovery(self) -> None:
        if self._discovery:
            self._discovery.stop()
            self._discovery = None

    # What `Discovery` asks of its host.

    def _found_loop(self) -> "HandLoop | None":
        return cast("HandLoop | None", self._block_loop)

    def _begin_found(self, evidence: "Evidence") -> "HandLoop | None":
        self._models.add((), [one for one in evidence.optimizers if not self._models.has(one)])
        if self._awaits_start:
            self._start()
        return self._found_loop()

    def _end_found(self) -> None:
        loop, self._block_loop = self._block_loop, None
        self._awaits_start = True
        if loop and self._run:
            loop.close(failed=False)
            self._run.finish()

    def _take_optimizer(self, optimizer: Any) -> bool:
        self._models.add((), [optimizer])
        return True

    def _stands_aside(self) -> bool:
        return False
