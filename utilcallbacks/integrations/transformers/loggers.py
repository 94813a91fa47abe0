"""Adds the metrics to the Trainer's own logs, and gives the findings to its integrations."""

import math
from collections.abc import Callable
from typing import Any

from transformers import PrinterCallback, ProgressCallback
from transformers.integrations import MLflowCallback, TensorBoardCallback, WandbCallback
from typing_extensions import override

from ...monitor.loggers import Loggers
from ...monitor.run_monitor import RunMonitor
from ...outputs.metrics import Metrics
from ...runtime.patches import Patches
from .. import trackers
from .frames import TrainerCall


class TrainerLoggers(Loggers):
    """Joins the row with the training loss before `Trainer.log` stores it and passes it on."""

    def __init__(self, call: TrainerCall, run: RunMonitor) -> None:
        self._call = call
        self._run = run
        self.tokens = 0  # since the last row
        self._row: Metrics = {}
        # Every rank logs between steps. What a subclass logs elsewhere may be of one rank alone.
        self.is_due = False

    def attach(self, patches: Patches) -> None:
        patches.wrap(self._call.trainer, "log", self._log)
        for callback in self._call.trainer.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback | PrinterCallback):
                patches.wrap(callback, "on_log", self._print)

    @override
    def step(self) -> int:
        return int(self._call.trainer.state.global_step)

    @override
    def log_text(self, key: str, text: str) -> None:
        if self._call.trainer.state.is_world_process_zero:
            for callback in self._call.trainer.callback_handler.callbacks:
                part = f"logging text to {type(callback).__name__}"
                self._run.attempt(part, _write_text, callback, key, text, self.step())

    def _log(self, original: Callable[..., Any], /, logs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_due and "loss" in logs:
            self.is_due = False
            tokens, self.tokens = self.tokens, 0
            metrics = self._run.metrics_since_last_row(tokens).items()
            # An integration warns of None, and NaN is not valid in a checkpoint's JSON.
            self._row = {k: v for k, v in metrics if v is not None and math.isfinite(v)}
            logs.update(self._row)
        return original(logs, *args, **kwargs)

    def _print(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Keeps the row on the console as short as it was. The monitor has lines of its own."""
        logs = kwargs.get("logs")
        if logs and not self._row.keys().isdisjoint(logs):
            kwargs["logs"] = {key: value for key, value in logs.items() if key not in self._row}
        return original(*args, **kwargs)


def _write_text(callback: Any, key: str, text: str, step: int) -> None:
    if isinstance(callback, TensorBoardCallback) and callback.tb_writer:
        callback.tb_writer.add_text(trackers.tag(key), trackers.as_markdown(text), step)
        callback.tb_writer.flush()
    elif isinstance(callback, WandbCallback) and callback._wandb.run:
        trackers.to_wandb(callback._wandb.run, key, text)
    elif isinstance(callback, MLflowCallback) and (active := callback._ml_flow.active_run()):
        trackers.to_mlflow(callback._ml_flow.MlflowClient(), active.info.run_id, key, text)
