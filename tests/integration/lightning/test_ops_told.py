"""When an op finding is printed, and that it is printed once."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.integration.kit import name
from tests.integration.lightning.ops_kit import WIDTH, Head, Net, fit, only, op_findings
from utilcallbacks import FindingError
from utilcallbacks.lightning import GPUMonitor


@pytest.fixture
def printed(caplog):
    """The warnings in the log so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "utilcallbacks" and record.levelno == logging.WARNING
    ]


def on_cpu(self, h):
    return h.cpu().tanh().to(h.device)


class Split(Net):
    """Its head goes to the CPU in the given epoch."""

    def __init__(self, epoch):
        super().__init__(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6))))
        self.epoch = epoch

    def on_fit_start(self):
        self.on_train_epoch_start()

    def on_train_epoch_start(self):
        if self.current_epoch == self.epoch:
            self.head.cpu()

    def forward(self, x):
        h = self.body(x).to(self.head[0].weight.device)
        return self.out(F.relu(self.head(h)).to(x.device))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def test_a_warning_comes_within_the_first_steps_and_never_again(printed):
    counts = []

    class Model(Net):
        def on_train_batch_start(self, *_):
            counts.append(sum("[cpu-op]" in line for line in printed()))

    fit(Model(Head(on_cpu)), steps=8, validation=3, epochs=3)
    assert counts[4:] == [1] * 20
    (line,) = [line for line in printed() if "[cpu-op]" in line]
    assert "h.cpu().tanh()" in line


@pytest.mark.parametrize("epoch", [0, 1])
def test_a_module_on_the_cpu_is_printed_once_with_its_line(printed, epoch):
    found = only(fit(Split(epoch), steps=6, epochs=3))
    assert (name(found), found.layer) == ("cpu-tensor/weight", "head")
    (line,) = [line for line in printed() if "[cpu-" in line]
    assert "self.head(h)" in line


def test_a_comment_silences_a_layer_that_is_on_the_cpu_on_purpose(printed):
    class OnPurpose(Split):
        def forward(self, x):
            h = self.head(self.body(x).cpu())  # utilcallbacks: ignore[cpu-tensor]
            return self.out(h.to(x.device))

    report = fit(OnPurpose(0), steps=6, monitor=GPUMonitor(fail_on=["cpu-tensor"]))
    assert (op_findings(report), report.verdict.ran_on) == ([], "gpu")
    assert not [line for line in printed() if "[cpu-" in line]


def test_fail_on_stops_the_fit_early():
    model = Net(Head(on_cpu))
    with pytest.raises(FindingError, match="tanh runs on the CPU"):
        fit(model, steps=50, monitor=GPUMonitor(fail_on=["cpu-op"]))
    assert model.global_step <= 4
