"""Hands interim metrics and text to the trackers behind a Keras fit's logging callbacks.

Keras passes its callbacks figures only at a batch's or an epoch's end, and never text. So each
tracker is written to directly, beside what its callback writes.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from typing_extensions import override

from ...engines.keras_model.tree import is_a
from ...monitor.loggers import Loggers
from ...monitor.run_monitor import RunMonitor
from ...outputs.metrics import Metrics
from ...runtime.attributes import stored
from ...runtime.patches import Patches
from .. import trackers

_Row = dict[str, float]


class _Tracker(Protocol):
    """`step` counts the fit's batches."""

    def log_row(self, row: _Row, step: int) -> None: ...

    def log_text(self, key: str, text: str, step: int) -> None: ...


class CallbackLoggers(Loggers):
    """Logs to TensorBoard, W&B and MLflow, if one of `callbacks` does."""

    def __init__(self, callbacks: Sequence[Any], run: RunMonitor) -> None:
        self._run = run
        patches = run.patches()
        self._boards = [_TensorBoard(one, patches) for one in callbacks if is_a(one, "TensorBoard")]
        self._trackers: list[tuple[str, _Tracker]] = [("TensorBoard", one) for one in self._boards]
        if wandb_callbacks := [one for one in callbacks if _is_from("wandb", one)]:
            self._trackers.append(("W&B", _WandB(wandb_callbacks)))
        if any(_is_from("mlflow", one) for one in callbacks):
            self._trackers.append(("MLflow", _MLflow()))

    @override
    def log_metrics(self, metrics: Metrics) -> None:
        row = {key: value for key, value in metrics.items() if value is not None}
        self._to_each("logging", lambda tracker, step: tracker.log_row(row, step))

    @override
    def log_text(self, key: str, text: str) -> None:
        self._to_each("logging text", lambda tracker, step: tracker.log_text(key, text, step))

    @override
    def close(self) -> None:
        for board in self._boards:
            board.close()

    def _to_each(self, what: str, write: Callable[[_Tracker, int], None]) -> None:
        for name, tracker in self._trackers:
            self._run.attempt(f"{what} to {name}", write, tracker, self._run.batches_done())


def _is_from(package: str, callback: object) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(callback).__mro__)


class _TensorBoard:
    """Uses the callback's writer, which is TensorFlow's or else tensorboardX's.

    The callback's `on_train_end` may come before the verdict, so its writer is kept open till then.
    """

    def __init__(self, callback: Any, patches: Patches) -> None:
        self._callback = callback
        self._should_close = False
        patches.replace(callback, "_close_writers", self._put_off_closing)

    def log_row(self, row: _Row, step: int) -> None:
        with self._writer() as writer:
            write = getattr(writer, "add_scalar", None) or sys.modules["tensorflow"].summary.scalar
            for key, value in row.items():
                write(f"batch_{key}", value, step)

    def log_text(self, key: str, text: str, step: int) -> None:
        with self._writer() as writer:
            write = getattr(writer, "add_text", None) or sys.modules["tensorflow"].summary.text
            write(trackers.tag(key), trackers.as_markdown(text), step)

    def close(self) -> None:
        if self._should_close:
            self._callback._close_writers()

    def _put_off_closing(self) -> None:
        self._should_close = True
        for writer in self._callback._writers.values():
            writer.flush()

    @contextlib.contextmanager
    def _writer(self) -> Iterator[Any]:
        writer = self._callback._train_writer
        with contextlib.ExitStack() as stack:
            stack.callback(writer.flush)
            if hasattr(writer, "as_default"):
                tf = sys.modules["tensorflow"]
                stack.enter_context(tf.device("CPU"))
                stack.enter_context(writer.as_default())
                stack.enter_context(tf.summary.record_if(True))  # whatever `update_freq` is
            yield writer


class _WandB:
    """Writes to the current run, as W&B's callbacks do. The user may have finished it."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = callbacks
        self._wandb: Any = sys.modules["wandb"]

    def log_row(self, row: _Row, step: int) -> None:
        # One that logs batches has its own count of them, for the same axis.
        counts = (one.global_batch for one in self._callbacks if stored(one, "logging_batch_wise"))
        if run := self._wandb.run:
            run.define_metric("batch/*", step_metric="batch/batch_step")
            named = {f"batch/{key}": value for key, value in row.items()}
            run.log({**named, "batch/batch_step": next(counts, step)})

    def log_text(self, key: str, text: str, step: int) -> None:
        if run := self._wandb.run:
            trackers.to_wandb(run, key, text)


class _MLflow:
    """Writes to the run that MLflow's callback uses."""

    def __init__(self) -> None:
        self._mlflow: Any = sys.modules["mlflow"]
        # Each thread has its own active run, and a background thread may end the fit.
        self._run = self._mlflow.active_run()

    def log_row(self, row: _Row, step: int) -> None:
        if run_id := self._run_id():
            named = {f"batch_{key}": value for key, value in row.items()}
            self._mlflow.log_metrics(named, step=step, run_id=run_id)

    def log_text(self, key: str, text: str, step: int) -> None:
        if run_id := self._run_id():
            trackers.to_mlflow(self._mlflow.MlflowClient(), run_id, key, text)

    def _run_id(self) -> str | None:
        self._run = self._run or self._mlflow.active_run()  # the callback may have started it
        return str(self._run.info.run_id) if self._run else None
