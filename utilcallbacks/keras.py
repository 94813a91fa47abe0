"""The monitors for Keras 3 on TensorFlow, JAX or torch, and for Keras 2 (`tf_keras`)."""

import os
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import override

from .engines.keras_backend import backend_of
from .integrations.extras import installed
from .integrations.keras.frames import is_within_own_run, model_of_call
from .integrations.keras_loop.monitor import LoopMonitor
from .monitor.base import MonitorBase, NewRun
from .monitor.options import suggests_options
from .runtime.guard import Part

if TYPE_CHECKING:
    from keras import Model
    from keras.callbacks import Callback

    from .integrations.keras.loop import KerasLoop
    from .records.events import Task
    from .reports.report import RunReport
else:
    _keras = sys.modules.get("keras") or sys.modules.get("tf_keras")
    Callback = (_keras or installed(("keras",), "keras", "tensorflow")[0]).callbacks.Callback

__all__ = ["GPUMonitor", "LoopMonitor"]

_Logs = dict[str, Any] | None


class GPUMonitor(MonitorBase["KerasLoop"], Callback):
    """A Keras callback that logs whether training runs on the GPU, and what slows it down.

    Add it to the callbacks of `fit`, `evaluate` or `predict`, in any position. A fit's findings and
    verdict also go to TensorBoard, W&B and MLflow, if one of its callbacks logs there. If you write
    your own loop instead of calling `fit`, use `LoopMonitor`.

    The log gets a first line that says where the weights are, a line for each epoch, and a verdict.
    A tensor or op on the CPU, a slow data loader or a needless sync gets one warning, with your
    line of code, its cost and a fix. The lines go to the `logging` logger "utilcallbacks", or to
    stderr if that has no handler. The monitor changes no result, and never waits for the GPU.

    Example:
        ```python
        from utilcallbacks.keras import GPUMonitor

        monitor = GPUMonitor()
        model.fit(x, y, epochs=5, callbacks=[monitor])
        assert monitor.report.verdict.ran_on == "gpu"
        ```

    Args:
        output_dir: A folder in which each run writes a JSONL record, for `utilcallbacks.load` and
            `utilcallbacks report`. By default no file is written.
        ignore: A finding code, or several, to leave out. To leave one out for a single line, end
            that line with `# utilcallbacks: ignore[code]`.
        fail_on: A finding code, or several, that stop the run with `utilcallbacks.FindingError`.
            "warning" stands for every warning.
        metrics: What goes to `History` and logging callbacks each epoch. "core" is the keys
            below, "all" adds power, percentiles and more, and "none" is nothing.
            A missing reading is NaN.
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
        - `gpu/util_estimate_pct`: On torch, an estimate of utilization where the driver gives none.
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
        super().__init__()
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
        self._model_ref: weakref.ref[Model] | None = None
        self._supports_tf_logs = True  # or Keras 2 waits for each step's logs

    @override
    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | dict.fromkeys(state.keys() & {"model", "_model", "_model_ref"})

    @override
    def set_model(self, model: "Model") -> None:
        # The model is held weakly, so that a monitor kept for its report does not keep it.
        self._model_ref = weakref.ref(model)
        super().set_model(weakref.proxy(model))
        self._import_early("integrations.keras.loop", f"engines.{backend_of(model)}.engine")

    @override
    def on_train_begin(self, logs: _Logs = None, *args: Any, **kwargs: Any) -> None:
        if args:  # Hugging Face's Trainer has a hook of this name
            self._refuse_other_framework()
        if self._loop and not self._own_loop():
            return
        # An earlier callback's run may have called `set_model` again, with another model.
        model = model_of_call("fit", self)
        if model is None and self._model_ref:
            model = self._model_ref()
        self._begin("fit", model)

    @override
    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        if loop := self._own_fit():
            _begin_epoch(loop, epoch)

    @override
    def on_test_begin(self, logs: _Logs = None) -> None:
        if not self._begin_pass("evaluate") and (loop := self._own_fit()):
            loop.run.attempt(Part.LOOP_TIMING, loop.validation_begin)
            loop.run.validation_begin()

    @override
    def on_test_end(self, logs: _Logs = None) -> None:
        if loop := self._own_fit():
            loop.run.clean_up(Part.LOOP_TIMING, loop.validation_end)
            loop.run.validation_end()

    @override
    def on_predict_begin(self, logs: _Logs = None) -> None:
        self._begin_pass("predict")

    @override
    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if (loop := self._own_loop()) and not loop.closes_epochs:
            loop.close_epoch(logs)
            loop.run.log_epoch()

    @override
    def on_train_end(self, logs: _Logs = None) -> None:
        if loop := self._own_loop():
            loop.run.finish()

    @override
    def _keep_report(self, report: "RunReport") -> None:
        if self._loop:
            self._loop.release()
        super()._keep_report(report)

    def _begin(self, task: "Task", model: "Model") -> "KerasLoop | None":
        if loop := self._begin_run(partial(_follow, model, task)):
            loop.run.attempt(Part.LOOP_TIMING, loop.attach, self)
            if not loop.sees_steps:
                loop.run.patches().wrap(self, "on_train_batch_begin", self._begin_step)
            loop.run.start()
        return loop

    def _begin_step(self, hook: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if loop := self._own_loop():
            loop.run.step_begin("train")
        hook(*args, **kwargs)

    def _begin_pass(self, task: "Task") -> bool:
        """Begins the run of an `evaluate` or `predict`, unless it is part of another."""
        model = model_of_call(task, self)
        if model is None or is_within_own_run(self) or (self._loop and self._loop.is_under_way()):
            return False
        if loop := self._begin(task, model):
            _begin_epoch(loop, 0)
        return True

    def _own_fit(self) -> "KerasLoop | None":
        loop = self._own_loop()
        return loop if loop and loop.run.task == "fit" else None

    def _own_loop(self) -> "KerasLoop | None":
        """The fit's loop, unless this hook is of a run that began within the fit."""
        loop = self._loop
        return None if loop is None or loop.is_in_other_run() else loop

    # Keras 2 asks these three of every callback.

    def _implements_train_batch_hooks(self) -> bool:
        return False

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False


def _begin_epoch(loop: "KerasLoop", epoch: int) -> None:
    loop.run.attempt(Part.LOOP_TIMING, loop.epoch_begin)
    loop.run.epoch_begin(epoch)


def _follow(model: "Model", task: "Task", new_run: NewRun) -> "KerasLoop":
    """Imports the bulk of the package, so it runs under the guard."""
    from .integrations.keras.loop import KerasLoop

    return KerasLoop(model, task, new_run)
