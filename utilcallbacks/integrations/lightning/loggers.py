"""Hands metrics and text to a Trainer's loggers. `self.log` would wait for the GPU."""

from collections.abc import Callable
from typing import Any

from typing_extensions import override

from ...monitor.loggers import Loggers
from ...monitor.run_monitor import RunMonitor
from ...outputs.metrics import Metrics
from ...runtime.patches import Patches
from .. import trackers
from .classes import is_a


class TrainerLoggers(Loggers):
    """Logs each row at the step of Lightning's own rows.

    That step is a count of optimizer steps, unless the user logs a "step" of their own. Reading
    theirs would wait for the GPU, so it is taken from the latest row that Lightning has logged.
    """

    def __init__(self, trainer: Any, run: RunMonitor) -> None:
        self._trainer = trainer
        self._run = run
        # The user's step in Lightning's latest row within an epoch, and in one at this epoch's end.
        self._users_step: int | None = None
        self._users_epoch_step: int | None = None
        self._has_seen_users_step = False
        self._latest_step: int | None = None  # that a logger was given
        self._in_epoch_row = False
        self._follows_epoch_row = False
        self._epoch_row: Metrics | None = None  # until Lightning has logged its own
        self._early_rows: list[Metrics] = []  # until the user's step is first seen

    def attach(self, patches: Patches) -> None:
        connector = getattr(self._trainer, "_logger_connector", None)
        if not self._trainer.loggers:
            return
        if hasattr(connector, "log_metrics"):
            patches.wrap(connector, "log_metrics", self._around_row)
            patches.wrap(self._trainer.loggers[0], "log_metrics", self._note_step)
        if hasattr(connector, "update_train_epoch_metrics"):
            patches.wrap(connector, "update_train_epoch_metrics", self._around_epoch_row)
            self._follows_epoch_row = True

    @override
    def step(self) -> int:
        return self._optimizer_steps() if self._users_step is None else self._users_step

    @override
    def log_metrics(self, metrics: Metrics) -> None:
        self._log_row(metrics, self._users_step, self._optimizer_steps())

    def log_epoch(self, metrics: Metrics) -> None:
        """Logs an epoch's row after Lightning's, as `on_train_epoch_end` may log the step."""
        self._epoch_row = metrics
        if not self._follows_epoch_row:
            self._log_epoch_row(self._optimizer_steps() - 1)

    @override
    def log_text(self, key: str, text: str) -> None:
        if self._trainer.is_global_zero:
            self._to_each("logging text", _write_text, key, text, self.step())

    @override
    def close(self) -> None:
        self._log_epoch_row(self._optimizer_steps() - 1)
        for row in self._early_rows[-1:]:  # the user's step never came, so they share Lightning's
            self._to_each("logging", _write_row, row, max(self._optimizer_steps() - 1, 0))

    def _optimizer_steps(self) -> int:
        epoch_loop = self._trainer.fit_loop.epoch_loop
        return int(getattr(epoch_loop, "_batches_that_stepped", self._trainer.global_step))

    def _around_row(self, original: Any, metrics: Any, step: int | None = None) -> None:
        original(metrics, step)
        if step is not None or not metrics:  # validation's steps have an axis of their own
            return
        users_step = self._latest_step if "step" in metrics else None
        if self._trainer.training and not self._in_epoch_row:
            self._users_step = users_step
        elif users_step is not None:
            self._users_epoch_step = users_step
        if users_step is not None:
            self._has_seen_users_step = True
            while self._early_rows:
                self._to_each("logging", _write_row, self._early_rows.pop(0), users_step)

    def _note_step(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._latest_step = kwargs.get("step")
        return original(*args, **kwargs)

    def _around_epoch_row(self, original: Any) -> None:
        self._in_epoch_row = True
        try:
            original()
        finally:
            self._in_epoch_row = False
        self._log_epoch_row(self._optimizer_steps())  # Lightning has taken one off meanwhile

    def _log_epoch_row(self, optimizer_step: int) -> None:
        metrics, self._epoch_row = self._epoch_row, None
        own_step, self._users_epoch_step = self._users_epoch_step, None
        if metrics:
            users_step = self._users_step if own_step is None else own_step
            self._log_row(metrics, users_step, max(optimizer_step, 0))

    def _log_row(self, metrics: Metrics, users_step: int | None, optimizer_step: int) -> None:
        row: Metrics = {key: value for key, value in metrics.items() if value is not None}
        if not row or not self._trainer.loggers:
            return
        if users_step is not None:
            self._to_each("logging", _write_row, row, users_step)
        elif self._awaits_users_step():
            self._early_rows.append(row)
        else:
            row["epoch"] = self._trainer.current_epoch
            self._to_each("logging", _write_row, row, optimizer_step)

    def _awaits_users_step(self) -> bool:
        """Whether the user logs a step, which has not been in a row yet."""
        connector = getattr(self._trainer, "_logger_connector", None)
        return not self._has_seen_users_step and "step" in getattr(connector, "_logged_metrics", ())

    def _to_each(self, what: str, write: Callable[..., None], *args: Any) -> None:
        for logger in self._trainer.loggers:
            self._run.attempt(f"{what} to {type(logger).__name__}", write, logger, *args)


def _write_row(logger: Any, row: Metrics, step: int) -> None:
    logger.log_metrics(dict(row), step=step)
    logger.save()


def _write_text(logger: Any, key: str, text: str, step: int) -> None:
    if is_a(logger, "TensorBoardLogger"):
        logger.experiment.add_text(trackers.tag(key), trackers.as_markdown(text), step)
        logger.experiment.flush()
    elif is_a(logger, "WandbLogger"):
        trackers.to_wandb(logger.experiment, key, text)
    elif is_a(logger, "MLFlowLogger"):
        trackers.to_mlflow(logger.experiment, logger.run_id, key, text)
