"""The Lightning fits that are timed, and the monitors that ours is set beside."""

import contextlib
import io
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import lightning.pytorch as pl
import torch
import torch._dynamo  # or each forked process imports it, for its first optimizer
from typing_extensions import override

from .pairs import Row
from .steps import Fit, StepDone, compare_steps
from .turns import Schedule

EPOCH_STEPS = 600
_ENDLESS = 10**9
_PASS_S = 1e-7  # about what one pass of `compute`'s loop takes
_MAX_PASS_S = 2e-6  # unless it is held up or traced


class NearlyEmpty(pl.LightningModule):
    """A model whose step launches nothing, so the loop and its callbacks are all of its time."""

    def __init__(self, step_done: StepDone) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.step_done = step_done

    @override
    def training_step(self, batch: object, index: int) -> None:
        if self.step_done():
            self.trainer.should_stop = True

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


class Small(pl.LightningModule):
    """Two small layers, and a call of `work` in each step."""

    def __init__(self, work: Callable[[], None], step_done: StepDone) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 1))
        self.work = work
        self.step_done = step_done

    @override
    def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
        loss = self.layers(batch).square().mean()
        self.work()
        if self.step_done():
            self.trainer.should_stop = True
        return loss

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def compute(seconds: float) -> None:
    """Run Python for this long. Whatever holds the thread up, or traces it, comes on top."""
    last = time.perf_counter()
    while seconds > 0:
        now = time.perf_counter()
        seconds -= now - last if now - last < _MAX_PASS_S else _PASS_S
        last = now


def fit_nearly_empty(callbacks: list[Any], step_done: StepDone) -> None:
    """One endless epoch of `NearlyEmpty`."""
    _fit(NearlyEmpty(step_done), range(_ENDLESS), callbacks)


def fit_small(
    work: Callable[[], None],
    callbacks: list[Any],
    step_done: StepDone,
    ranks: int = 1,
    epoch_steps: int = EPOCH_STEPS,
) -> None:
    """Epochs of `Small`."""
    from tools.small_fit import loader

    _fit(Small(work, step_done), loader(epoch_steps), callbacks, ranks)


def compare_other_monitors(title: str, fit: Fit, schedule: Schedule, rounds: int) -> Iterator[Row]:
    """What `DeviceStatsMonitor` and TraceML add to a step of `fit`."""
    device_stats = pl.callbacks.DeviceStatsMonitor
    yield from compare_steps(f"{title}, DeviceStatsMonitor", fit, device_stats, schedule, rounds)
    if not find_spec("traceml_ai"):
        yield f"{title}, TraceML", "not measured: traceml-ai is not installed"
        return
    # Its callback alone: its samplers and patches need its server, and would add more.
    from traceml_ai.integrations.lightning import TraceMLCallback

    yield from compare_steps(f"{title}, TraceML", fit, TraceMLCallback, schedule, rounds)


def _fit(model: pl.LightningModule, batches: Any, callbacks: list[Any], ranks: int = 1) -> None:
    from tools.device import gpu
    from tools.small_fit import trainer

    options = gpu.trainer_kwargs(devices=ranks) | {"use_distributed_sampler": False}
    logger = pl.loggers.logger.DummyLogger()  # `DeviceStatsMonitor` needs one
    with contextlib.redirect_stderr(io.StringIO()):
        trainer(callbacks, epochs=-1, logger=logger, **options).fit(model, batches)
