"""A 60 s Lightning fit of 10 ms steps, all in: start, traced steps, sampling and the verdict."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from typing_extensions import override

from utilcallbacks.hardware.sampler import GpuSampler
from utilcallbacks.lightning import GPUMonitor
from utilcallbacks.monitor.watcher import Watcher

from .lightning_step import Empty
from .pairs import format_added, interleave, print_row, silence_logs
from .turns import Turns, in_own_process, paired

STEP_S = 0.010
STEPS = 600
EPOCHS = 10
TURN = 10
ROUNDS = 3
_MAX_TICK_S = 5e-6  # between two readings of the clock, when nothing comes between them


class Model(pl.LightningModule):
    """Two small layers, and a call of `work` in each step, which sets the step's time."""

    def __init__(self, work: Callable[[], None], hand_over: Callable[[], None] | None) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 1))
        self.work = work
        self.hand_over = hand_over

    @override
    def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
        loss = self.layers(batch).square().mean()
        self.work()
        if self.hand_over and not (index + 1) % TURN:
            self.hand_over()
        return loss

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def compute(seconds: float) -> None:
    """Run Python for this long, not counting any time for which the thread is held up."""
    last = time.perf_counter()
    while seconds > 0:
        now = time.perf_counter()
        seconds -= now - last if now - last < _MAX_TICK_S else 0
        last = now


def fit(model: Model, callbacks: list[Any], epochs: int, steps: int = STEPS) -> float:
    """Train, and return the seconds until the device has finished."""
    from tools.device import DEVICE
    from tools.small_fit import loader, trainer

    runner = trainer(callbacks, epochs)
    batches = loader(steps)
    started = time.perf_counter()
    runner.fit(model, batches)
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - started


def busy() -> None:
    """Measure a fit whose GPU sets the pace, so that whole fits can be compared."""
    from tools.device import gpu

    def run(*callbacks: Any, epochs: int = EPOCHS) -> float:
        return fit(Model(partial(gpu.launch, STEP_S), None), list(callbacks), epochs)

    run(GPUMonitor(), epochs=1)  # imports happen once a process
    times = interleave({"none": run, "ours": lambda: run(GPUMonitor())}, rounds=3, warm_up=False)
    title = f"Fit of {statistics.median(times['none']):.0f} s, GPU busy"
    print_row(title, format_added(times["none"], times["ours"], 2), "0.5%")


def run_in_turns(
    work: Callable[[], None], callback: Callable[[], Any] | None, turns: Turns
) -> None:
    """Run one fit, with a new `callback()` if one is given."""
    fit(Model(work, None), [GPUMonitor()], epochs=1, steps=10)  # imports happen once a process
    with turns:  # the two halves make 60 s
        fit(Model(work, turns.hand_over), [callback()] if callback else [], EPOCHS // 2)


def loop_seconds() -> float:
    """What a step takes beside its `work`."""
    model = partial(Model, partial(compute, STEP_S), None)
    fit(model(), [], epochs=1, steps=10)
    return fit(model(), [], epochs=1, steps=200) / 200 - STEP_S


def threads_share(work: Callable[[], None]) -> float:
    """The CPU time of the monitor's threads, which a run in turns leaves to another core."""
    spent: list[float] = []

    def timed(run: Callable[[Any], None], thread: Any) -> None:
        run(thread)
        spent.append(time.thread_time())

    fit(Model(work, None), [GPUMonitor()], epochs=1, steps=10)  # imports happen once a process
    for kind in (GpuSampler, Watcher):
        kind._run = lambda thread, run=kind._run: timed(run, thread)
    seconds = fit(Model(work, None), [GPUMonitor()], EPOCHS)
    return sum(spent) / seconds


def idle() -> None:
    """Measure fits whose host sets the pace, while it waits and while it computes."""
    rest_s = max(STEP_S - in_own_process(loop_seconds), 0)
    waiting = partial(time.sleep, rest_s)
    computing = partial(compute, rest_s)
    for how, work, name, callback in (
        ("waits", waiting, "GPUMonitor", GPUMonitor),
        ("computes", computing, "GPUMonitor", GPUMonitor),
        ("computes", computing, "an empty callback", Empty),
    ):
        runs = {name: partial(run_in_turns, work, callback)}
        base, other = paired(partial(run_in_turns, work, None), runs, ROUNDS, sum)[name]
        title = f"Fit of {2 * statistics.median(base):.0f} s, GPU idle while the host {how}"
        target = "0.5%" if callback is GPUMonitor else ""
        print_row(f"{title}, with {name}", format_added(base, other, 2), target)
    share = in_own_process(partial(threads_share, computing))
    print_row(
        "Our threads' CPU time while the host computes, as a share of one core", f"{share:.2%}"
    )


if __name__ == "__main__":
    silence_logs()
    {"busy": busy, "idle": idle}[sys.argv[1]]()
