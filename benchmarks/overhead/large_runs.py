"""A run of a million steps, and a model of many tensors."""

import gc
import time
from collections.abc import Iterator

import psutil
import torch

from tools.device import DEVICE
from utilcallbacks.engines.torch.tensors import ModelTensors
from utilcallbacks.torch import GPUMonitor

from .footprint import MB
from .pairs import Row, format_added, interleave


def memory_growth() -> Iterator[Row]:
    """How resident memory changes over a million steps."""
    resident = []
    with GPUMonitor(torch.nn.Linear(4, 4, device=DEVICE)) as monitor:
        for epoch in range(10_000):
            for _ in monitor.epoch(range(100)):
                pass
            if epoch in (999, 9_999):
                gc.collect()
                resident.append(psutil.Process().memory_info().rss)
    grown = f"{(resident[1] - resident[0]) / MB:+.1f} MB"
    yield "Memory from step 100,000 to 1,000,000, and epoch 1,000 to 10,000", grown


def many_tensors(rounds: int) -> Iterator[Row]:
    """What the placement checks cost for a model of 10,000 tensors."""
    model = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(5000)).to(DEVICE)
    check_s = min(_check_s(model) for _ in range(rounds))
    yield "One placement check of 10,000 tensors", f"{1e3 * check_s:.0f} ms"
    runs = {"few": lambda: _epochs_s(model[0]), "many": lambda: _epochs_s(model)}
    times = interleave(runs, rounds)
    title = "Epochs of 0.2 s with 10,000 tensors against 2, from the fourth"
    yield title, format_added(times["few"], times["many"])


def _check_s(model: torch.nn.Module) -> float:
    started = time.perf_counter()
    ModelTensors([model], []).placement()
    return time.perf_counter() - started


def _epochs_s(model: torch.nn.Module) -> float:
    stamps = []
    with GPUMonitor(model) as monitor:
        for _ in range(12):
            for _ in monitor.epoch(range(20)):
                time.sleep(0.01)
            stamps.append(time.perf_counter())
    return stamps[-1] - stamps[2]
