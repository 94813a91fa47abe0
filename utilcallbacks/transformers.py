"""The monitor for Hugging Face's Trainer."""

import os
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import override

from .integrations.extras import installed
from .integrations.transformers.frames import TrainerCall, pass_call, training_call
from .monitor.base import MonitorBase, NewRun
from .monitor.options import suggests_options
from .runtime.guard import Part

(_transformers,) = installed(("transformers",), "transformers", "transformers")

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from .integrations.transformers.loop import TrainerLoop
    from .reports.report import RunReport
else:
    TrainerCallback = _transformers.TrainerCallback

__all__ = ["GPUMonitor"]


class GPUMonitor(MonitorBase["TrainerLoop"], TrainerCallback):
    """A Trainer callback that logs whether training runs on the GPU, and what slows it down.

    Add it to a Trainer's callbacks, in any position. It watches `train`, and also `evaluate` and
    `predict` from their second batch on. With gradient accumulation, a step is one micro-batch.
    Fixes are given as settings of `TrainingArguments`. In a distributed job, one rank logs for all.

    The log gets a first line that says where the weights are, a line for each epoch, and a verdict.
    A tensor or op on the CPU, a slow data loader or a needless sync gets one warning, with your
    line of code, its cost and a fix. The lines go to the `logging` logger "utilcallbacks", or to
    stderr if that has no handler. The monitor changes no result, and never waits for the GPU.

    The metrics are added to each log entry that has the training loss, and cover the time since the
    previous one. So they are in `state.log_history`, and reach each `report_to` integration. Most
    of those put `train/` before the key.

    Example:
        ```python
        from utilcallbacks.transformers import GPUMonitor

        monitor = GPUMonitor()
        Trainer(model, args, train_dataset=dataset, callbacks=[monitor]).train()
        assert monitor.report.verdict.ran_on == "gpu"
        ```

    Args:
        output_dir: A folder in which each run writes a JSONL record, for `utilcallbacks.load` and
            `utilcallbacks report`. By default no file is written.
        ignore: A finding code, or several, to leave out. To leave one out for a single line, end
            that line with `# utilcallbacks: ignore[code]`.
        fail_on: A finding code, or several, that stop the run with `utilcallbacks.FindingError`.
            "warning" stands for every warning.
        metrics: What is added to the Trainer's logs every `logging_steps`. "core" is the keys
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
        - `gpu/tokens_per_s`: The elements of `input_ids` trained on in a second, padding included.
        - `host/ram_mib`: The RAM of the process and its workers.

    Raises:
        TypeError: An option is unknown, or has the wrong type.
        ValueError: An option has an invalid value, such as an unknown finding code.
        FindingError: From `train`, for a finding that `fail_on` names. Nothing else is raised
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
        self._has_failed = False  # to begin its latest run

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._is_within_run():
            self._begin(training_call(_transformers.Trainer))

    @override
    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The first hook that `evaluate` and `predict` call."""
        if not self._has_failed and not self._is_within_run():
            self._begin(pass_call(_transformers.Trainer))

    @override
    def _keep_report(self, report: "RunReport") -> None:
        if self._loop:
            self._loop.release()
        super()._keep_report(report)

    def _is_within_run(self) -> bool:
        loop = self._loop
        return loop is not None and not loop.call.is_over()

    def _begin(self, call: TrainerCall | None) -> None:
        if call is None:
            return
        loop = self._begin_run(partial(_follow, call))
        self._has_failed = loop is None
        if loop:
            loop.run.attempt(Part.LOOP_TIMING, loop.attach, self._options.metrics != "none")
            loop.start()


def _follow(call: TrainerCall, new_run: NewRun) -> "TrainerLoop":
    """Imports the bulk of the package, so it runs under the guard."""
    from .integrations.transformers.loop import TrainerLoop

    return TrainerLoop(call, new_run)
