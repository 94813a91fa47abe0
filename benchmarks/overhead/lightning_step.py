"""A near-empty Lightning step with no callback, an empty one, ours and three other monitors."""

import contextlib
import io
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch

from tests.scenarios.kit_lightning import trainer
from utilcallbacks.lightning import GPUMonitor

from .pairs import added, interleave, quiet, row, undisturbed, worded

STEPS, BLOCK = 2000, 100


class NearlyEmpty(pl.LightningModule):
    """The step launches nothing, so the loop and its callbacks are all of its time."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.stamps: list[float] = []

    def training_step(self, batch: object, index: int) -> None:
        if index and not index % BLOCK:
            self.stamps.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


class Empty(pl.Callback):
    def on_train_batch_start(self, *_: object) -> None: ...

    def on_train_batch_end(self, *_: object) -> None: ...


def step_seconds(callback: Callable[[], Any] | None) -> float:
    model, logger = NearlyEmpty(), pl.loggers.logger.DummyLogger()
    with contextlib.redirect_stderr(io.StringIO()):
        trainer([callback()] if callback else [], logger=logger).fit(model, range(STEPS))
    return undisturbed(model.stamps, BLOCK)


def main() -> None:
    quiet()
    callbacks: dict[str, Any] = {
        "none": None,
        "an empty callback": Empty,
        "GPUMonitor": GPUMonitor,
        "DeviceStatsMonitor": pl.callbacks.DeviceStatsMonitor,
        "ThroughputMonitor": partial(pl.callbacks.ThroughputMonitor, lambda batch: 1),
    }
    try:  # its callback alone: its samplers and patches need its server, and would add more
        from traceml_ai.integrations.lightning import TraceMLCallback

        callbacks["TraceML's callback"] = TraceMLCallback
    except ImportError:
        row("TraceML", "not measured: pip install traceml-ai")
    times = interleave({name: partial(step_seconds, c) for name, c in callbacks.items()}, 21)
    base = times.pop("none")
    step_us = 1e6 * statistics.median(base)
    for name, other in times.items():
        result = f"{worded(base, other)}, {added(base, other)[0] * step_us:.0f} µs"
        target = "12%" if name == "GPUMonitor" else ""
        row(f"Lightning step of {step_us:.0f} µs, with {name}", result, target)
    if theirs := times.get("TraceML's callback"):
        share = added(base, times["GPUMonitor"])[0] / added(base, theirs)[0]
        row("What we add, over what TraceML's callback adds", f"{share:.2f}", "0.20")


if __name__ == "__main__":
    main()
