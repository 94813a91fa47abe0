"""The callback for Keras 3 on every backend, and for Keras 2 (`tf_keras`)."""

import sys
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

from .engines.keras_backend import backend_of
from .integrations.extras import installed
from .integrations.keras.frames import model_being_fit
from .monitor.base import MonitorBase
from .monitor.options import OptionArguments

if TYPE_CHECKING:
    from keras.callbacks import Callback as _Callback
    from typing_extensions import Unpack

    from .engines.base import Engine
    from .monitor.run_monitor import RunMonitor
    from .runtime.sites import Sources
else:
    _keras = sys.modules.get("keras") or sys.modules.get("tf_keras")
    _Callback = (_keras or installed(("keras",), "keras", "tensorflow")[0]).callbacks.Callback

__all__ = ["GPUMonitor"]


class GPUMonitor(MonitorBase, _Callback):
    """Says in the log whether training runs on the GPU, how busy that is, and what holds it back.

    Example:
        monitor = GPUMonitor()
        model.fit(x, y, epochs=5, callbacks=[monitor])
        print(monitor.report.verdict.summary)

    Args:
        output_dir: each fit adds a JSONL record under it. By default no file is written.
        ignore: finding codes to drop.
        fail_on: finding codes, or "warning" for all, that raise `utilcallbacks.FindingError`.
        metrics: "core", "all" or "none": what goes to `History` and the logging callbacks.
        trace_ops: whether to look at op placement on a few steps.
        sample_interval: seconds between hardware readings.
        report_interval: seconds between interim lines in a long epoch.
        stall_timeout: seconds without a finished step before `stalled`. None derives it.
        verbose: False keeps warnings only.
    """

    def __init__(self, **options: "Unpack[OptionArguments]") -> None:
        super().__init__()
        self._set_up(options)
        self._trained: weakref.ref[Any] | None = None
        self._supports_tf_logs = True  # or Keras 2 waits for each step's logs

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | dict.fromkeys(state.keys() & {"model", "_model", "_trained"})

    def set_model(self, model: Any) -> None:
        """The model is held weakly, so that a monitor kept for its report does not keep it."""
        self._trained = weakref.ref(model)
        super().set_model(weakref.proxy(model))
        self._prepare("integrations.keras.loop", f"engines.{backend_of(model)}.engine")

    def on_train_begin(self, logs: Any = None) -> None:
        if self._fit and not self._own_fit():
            return
        # An earlier callback's run may have called `set_model` again, with another model.
        model = model_being_fit(self)
        if model is None:
            model = self._trained and self._trained()
        if fit := self._begin("keras", [model], partial(_engine, model)):
            from .integrations.keras.loop import KerasLoop

            self._loop = KerasLoop(fit, model)
            fit.guard.run("loop timing", self._loop.attach, self)
            fit.start()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if fit := self._own_fit():
            fit.guard.run("loop timing", self._loop.epoch_begin)
            fit.epoch_begin(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._loop and not self._loop.marks_steps and (fit := self._own_fit()):
            fit.step_begin("train")

    def on_test_begin(self, logs: Any = None) -> None:
        if fit := self._own_fit():
            fit.guard.run("loop timing", self._loop.validation_begin)
            fit.validation_begin()

    def on_test_end(self, logs: Any = None) -> None:
        if fit := self._own_fit():
            fit.guard.always("loop timing", self._loop.validation_end)
            fit.validation_end()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if (fit := self._own_fit()) and not self._loop.closes_epochs:
            self._loop.close_epoch(logs)
            fit.say_epoch()

    def on_train_end(self, logs: Any = None) -> None:
        if fit := self._own_fit():
            fit.finish()

    def _own_fit(self) -> "RunMonitor | None":
        """A run that shares the callbacks and starts within the fit is its starter's time."""
        loop = self._loop
        return None if loop is None or loop.is_in_other_run() else self._fit

    def _implements_train_batch_hooks(self) -> bool:
        """Keras 2 asks these three of every callback."""
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks


def _engine(model: Any, sources: "Sources") -> "Engine":
    """Only the engine that trains is imported."""
    backend = backend_of(model)
    if backend == "torch":
        from .engines.torch.engine import KerasTorchEngine

        return KerasTorchEngine(model, sources)
    if backend == "jax":
        from .engines.jax.engine import JaxEngine

        return JaxEngine(model, sources)
    from .engines.tensorflow.engine import TensorFlowEngine

    return TensorFlowEngine(model, sources)
