"""Hands an epoch's metrics to a Trainer, without `self.log`, which would wait for the GPU."""

from typing import Any

import torch

from ...distributed.metrics import shared
from ...monitor.run_monitor import RunMonitor
from ...outputs.metrics import Metrics
from ...runtime.guard import Part


def publish(trainer: Any, metrics: Metrics, run: RunMonitor) -> None:
    """Sends them to `callback_metrics` and each logger, less the missing: loggers take numbers."""
    known = {key: value for key, value in metrics.items() if value is not None}
    if metrics:
        run.attempt(Part.CALLBACK_METRICS, _to_callbacks, trainer, metrics)
    for logger in trainer.loggers if known else ():
        run.attempt(f"logging to {type(logger).__name__}", _to_logger, trainer, logger, known)


def _to_callbacks(trainer: Any, metrics: Metrics) -> None:
    """Sets `callback_metrics`. In a job, every rank's callbacks must see the same."""
    seen = trainer.callback_metrics
    ranks = trainer.world_size
    for key, value in (shared(metrics, ranks) if ranks > 1 else metrics).items():
        if value is None:
            seen.pop(key, None)
        else:
            seen[key] = torch.tensor(value, dtype=torch.float64, device="cpu")


def _to_logger(trainer: Any, logger: Any, known: dict[str, float]) -> None:
    # The step of Lightning's own row for this epoch.
    steps = getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)
    logger.log_metrics({**known, "epoch": trainer.current_epoch}, step=max(steps - 1, 0))
    logger.save()
