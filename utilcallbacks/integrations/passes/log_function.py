"""Hands a hand-written loop's metrics to the function that was given as `log`."""

from collections.abc import Callable

from typing_extensions import override

from ...monitor.loggers import Loggers
from ...monitor.run_monitor import RunMonitor
from ...outputs.metrics import Metrics


class LogFunction(Loggers):
    """Calls the function with a new dict of floats, which leaves out what was not measured."""

    def __init__(self, log: Callable[[dict[str, float]], object], run: RunMonitor) -> None:
        self._log = log
        self._run = run

    @override
    def log_metrics(self, metrics: Metrics) -> None:
        if row := {key: float(value) for key, value in metrics.items() if value is not None}:
            self._run.attempt("logging to the `log` function", self._log, row)
