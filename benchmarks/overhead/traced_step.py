"""What tracing adds to one torch step, by the number of its ops."""

import statistics
import time
from collections.abc import Iterator

import torch
from torch import nn

from tools.device import DEVICE
from utilcallbacks.engines.torch.tracing import TorchTracer
from utilcallbacks.runtime.sites import Sources

from .pairs import Row


def rows(rounds: int) -> Iterator[Row]:
    """A model of few ops, and one of hundreds."""
    yield _measure("one linear layer", nn.Linear(16, 16), rounds)
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    yield _measure("a transformer of 6 layers", nn.TransformerEncoder(layer, 6), rounds)


def _measure(name: str, model: nn.Module, rounds: int) -> Row:
    """The median time that tracing adds to a training step of `model`."""
    model = model.to(DEVICE)
    x = torch.ones(2, 4, 16, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    step()
    added = []
    for _ in range(rounds):
        tracer = TorchTracer([model], [optimizer], Sources(), lambda: [x.device])
        started = time.perf_counter()
        step()
        between = time.perf_counter()
        tracer.begin("train", x)
        step()
        trace = tracer.end()
        added.append(time.perf_counter() - between - (between - started))
        tracer.close()
    assert trace and not trace.unseen, trace
    return f"Tracing a step of {name}, {trace.gpu_ops:,} ops", f"+{statistics.median(added):.2f} s"
