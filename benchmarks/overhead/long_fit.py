"""A 60 s Lightning fit of 10 ms steps, all in: start, traced steps, sampling and the verdict."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from tests.scenarios.device import DEVICE
from tests.scenarios.kit import spin
from tests.scenarios.kit_lightning import Net, loader, trainer
from utilcallbacks.hardware.sampler import Sampler
from utilcallbacks.lifecycle.fit import Fit
from utilcallbacks.lifecycle.timed import Timed
from utilcallbacks.lifecycle.watcher import Watcher
from utilcallbacks.lightning import GPUMonitor

from .pairs import interleave, quiet, row, worded

STEP_S, STEPS, EPOCHS = 0.010, 600, 10
HOST_S = 0.008  # with the loop's own 2 ms


class Model(Net):
    def __init__(self, busy: bool) -> None:
        super().__init__(STEP_S if busy else 0)
        self.busy = busy

    def on_train_batch_end(self, *_: object) -> None:
        if not self.busy:
            spin(HOST_S)


def fit_seconds(busy: bool, *callbacks: Any, epochs: int = EPOCHS) -> float:
    runner, model, batches = trainer(callbacks, epochs), Model(busy), loader(STEPS)
    started = time.perf_counter()
    runner.fit(model, batches)
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - started


def own_share(busy: bool) -> tuple[float, float, float]:
    """Shares of one fit: our calls on the training thread, tracing, and our threads' CPU time."""
    spent, depth = 0.0, 0

    def counted(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            nonlocal spent, depth
            depth, started = depth + 1, time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                depth -= 1
                spent += 0 if depth else time.perf_counter() - started

        return timed

    def with_cpu_time(run: Callable[..., None]) -> Callable[..., None]:
        def timed(*args: Any) -> None:
            run(*args)
            threads.append(time.thread_time())

        return timed

    threads: list[float] = []
    entries = [(Fit, name) for name in vars(Fit) if name[0] != "_" and callable(vars(Fit)[name])]
    for owner, name in (*entries, (Fit, "__init__"), (Timed, "__enter__"), (Timed, "__exit__")):
        setattr(owner, name, counted(getattr(owner, name)))
    for thread in (Sampler, Watcher):
        thread._run = with_cpu_time(thread._run)
    monitor = GPUMonitor()
    seconds = fit_seconds(busy, monitor)
    return spent / seconds, monitor.report.time.traced_s / seconds, sum(threads) / seconds


def main(kind: str) -> None:
    quiet()
    busy = kind == "busy"
    fit_seconds(busy, GPUMonitor(), epochs=1)  # imports happen once a process
    runs = {"none": lambda: fit_seconds(busy), "ours": lambda: fit_seconds(busy, GPUMonitor())}
    times = interleave(runs, 3, warm_up=False)
    title = f"Fit of {statistics.median(times['none']):.0f} s, GPU {kind}"
    row(f"{title}, {len(times['none'])} pairs", worded(times["none"], times["ours"], 2), "0.5%")
    shares = own_share(busy)
    parts = "{:.2%} in the loop, {:.2%} tracing, {:.2%} in our threads".format(*shares)
    row(f"{title}, our own time", f"{sum(shares):.2%}: {parts}", "0.5%")


if __name__ == "__main__":
    main(sys.argv[1])
