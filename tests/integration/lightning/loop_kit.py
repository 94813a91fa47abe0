"""The parts of a small hand-written loop whose GPU time is known."""

import contextlib

import pytest
import torch
from torch import nn

from tools.device import DEVICE, gpu
from tools.small_fit import loader  # noqa: F401
from utilcallbacks.integrations.torch.discovery import Discovery
from utilcallbacks.integrations.torch.script import ScriptMonitor


class Job:
    """A model and its optimizer. Each step queues `gpu_s` of GPU time."""

    def __init__(self, gpu_s=0.002, device=DEVICE):
        self.gpu_s = gpu_s
        self.model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 1)).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.parts = self.model, self.optimizer

    def infer(self, batch):
        loss = self.model(batch.to(DEVICE)).square().mean()
        gpu.launch(self.gpu_s)
        return loss

    def step(self, batch):
        loss = self.infer(batch)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss

    def train(self, batches):
        for batch in batches:
            self.step(batch)

    def evaluate(self, batches):
        return sum(self.infer(batch).item() for batch in batches)


@pytest.fixture
def nothing_compiled():
    """As in a new process, whatever other tests have compiled."""
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()


@contextlib.contextmanager
def found_runs():
    """Watches its body as `utilcallbacks run` does a script. Gives a list of the runs' reports."""
    reports = []

    class Keeping(ScriptMonitor):
        def _keep_report(self, report):
            super()._keep_report(report)
            reports.append(report)

    monitor = Keeping(on_failing=lambda: None)
    discovery = Discovery(monitor)
    discovery.start()
    try:
        yield reports
    finally:
        discovery.stop()
        monitor.end()


def counts(report):
    """Epochs, training steps and validation passes."""
    totals = report.run.warm_up, report.run.steady
    return len(report.epochs), sum(t.steps for t in totals), sum(t.validations for t in totals)
