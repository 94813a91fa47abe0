"""Keeps the metrics in `trainer.callback_metrics`, where checkpoints and `EarlyStopping` look."""

import math
from typing import Any

import torch

from ...distributed.metrics import shared
from ...monitor.run_monitor import RunMonitor
from ...outputs.metrics import KEY_PREFIXES, Metrics
from ...runtime.attributes import stored
from ...runtime.guard import Part
from ...runtime.patches import Patches
from .classes import is_a

# For a checkpoint that goes by the time, or a scheduler that looks after each step.
_REFRESH_EVERY_STEPS = 50


class CallbackMetrics:
    """Sets them at each epoch's end, and to those of the epoch so far wherever else they are read.

    In a job every rank's callbacks must see the same, so the moments go by counts, never by time.
    """

    def __init__(self, trainer: Any, run: RunMonitor) -> None:
        self._trainer = trainer
        self._run = run
        self._watched: set[str] = set()  # our keys that a callback or a scheduler monitors
        self._step_gaps: set[int] = set()  # some of those look after every so many steps
        self._has_set = False

    def attach(self, patches: Patches) -> None:
        trainer = self._trainer
        for watcher in (*trainer.callbacks, *trainer.lr_scheduler_configs):
            key = stored(watcher, "monitor")
            if not (isinstance(key, str) and key.startswith(KEY_PREFIXES)):
                continue
            self._watched.add(key)
            if every := stored(watcher, "_every_n_train_steps"):
                self._step_gaps.add(every)
            elif stored(watcher, "_train_time_interval") or stored(watcher, "interval") == "step":
                self._step_gaps.add(_REFRESH_EVERY_STEPS)
            if is_a(watcher, "EarlyStopping") and hasattr(watcher, "_evaluate_stopping_criteria"):
                patches.wrap(watcher, "_evaluate_stopping_criteria", _unless_missing)

    @property
    def needs_each_step(self) -> bool:
        return bool(self._step_gaps)

    def before_step(self) -> None:
        if self._step_gaps:
            step = self._trainer.global_step + 1
            if not self._has_set or any(step % gap == 0 for gap in self._step_gaps):
                self.set(self._run.metrics_so_far())

    def after_validation(self) -> None:
        """In a job that takes an exchange between the ranks, so only a watched key is worth it."""
        if self._watched or self._trainer.world_size == 1:
            self.set(self._run.metrics_so_far())

    def set(self, metrics: Metrics) -> None:
        if metrics:
            self._has_set = True
            self._run.attempt(Part.CALLBACK_METRICS, self._set, metrics)

    def _set(self, metrics: Metrics) -> None:
        """A missing reading is left out. If it is watched, its absence would end the fit."""
        seen = self._trainer.callback_metrics
        ranks = self._trainer.world_size
        metrics = shared(metrics, ranks) if ranks > 1 else metrics
        # The estimate has no key until the driver has turned out to give nothing.
        for key, value in ({"gpu/util_estimate_pct": None} | metrics).items():
            if value is None and key not in self._watched:
                seen.pop(key, None)
            else:
                number = math.nan if value is None else value
                seen[key] = torch.tensor(number, dtype=torch.float64, device="cpu")


def _unless_missing(evaluate: Any, current: Any) -> Any:
    """`EarlyStopping` stops at a NaN, but ours only says that there is no reading yet."""
    return (False, None) if current.device.type == "cpu" and current.isnan() else evaluate(current)
