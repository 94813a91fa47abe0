"""A near-empty Lightning step with no callback, an empty one, ours and three other monitors."""

import contextlib
import io
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from typing_extensions import override

from utilcallbacks.lightning import GPUMonitor

from .pairs import added, format_added, print_row, silence_logs
from .turns import Turns, mean_step, paired

STEPS = 5000
TURN = 50
ROUNDS = 7


class NearlyEmpty(pl.LightningModule):
    """A model whose step launches nothing, so the loop and its callbacks are all of its time."""

    def __init__(self, hand_over: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.hand_over = hand_over

    @override
    def training_step(self, batch: object, index: int) -> None:
        if not (index + 1) % TURN:
            self.hand_over()

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


class Empty(pl.Callback):
    """A callback that does nothing: the least that any step hook costs."""

    @override
    def on_train_batch_start(self, *_: object) -> None: ...

    @override
    def on_train_batch_end(self, *_: object) -> None: ...


def run_in_turns(callback: Callable[[], Any] | None, turns: Turns) -> None:
    """Run one fit, with a new `callback()` if one is given."""
    from tools.small_fit import trainer

    def fit(model: NearlyEmpty, steps: int) -> None:
        logger = pl.loggers.logger.DummyLogger()
        with contextlib.redirect_stderr(io.StringIO()):
            trainer([callback()] if callback else [], logger=logger).fit(model, range(steps))

    fit(NearlyEmpty(), 10)  # imports happen once a process
    with turns:
        fit(NearlyEmpty(turns.hand_over), STEPS)


def main() -> None:
    callbacks: dict[str, Any] = {
        "an empty callback": Empty,
        "GPUMonitor": GPUMonitor,
        "DeviceStatsMonitor": pl.callbacks.DeviceStatsMonitor,
        "ThroughputMonitor": partial(pl.callbacks.ThroughputMonitor, lambda batch: 1),
    }
    try:  # its callback alone: its samplers and patches need its server, and would add more
        from traceml_ai.integrations.lightning import TraceMLCallback

        callbacks["TraceML's callback"] = TraceMLCallback
    except ImportError:
        print_row("TraceML", "not measured: pip install traceml-ai")
    silence_logs()
    runs = {name: partial(run_in_turns, callback) for name, callback in callbacks.items()}
    steps = paired(partial(run_in_turns, None), runs, ROUNDS, partial(mean_step, TURN))
    shares = {}
    for name, (base, other) in steps.items():
        step_us = 1e6 * statistics.median(base)
        shares[name] = added(base, other)[0]
        result = f"{format_added(base, other)}, {shares[name] * step_us:.0f} µs"
        target = "12%" if name == "GPUMonitor" else ""
        print_row(f"Lightning step of {step_us:.0f} µs, with {name}", result, target)
    if theirs := shares.get("TraceML's callback"):
        share = shares["GPUMonitor"] / theirs
        print_row("What we add, over what TraceML's callback adds", f"{share:.2f}", "0.20")


if __name__ == "__main__":
    main()
