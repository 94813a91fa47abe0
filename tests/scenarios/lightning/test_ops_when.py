"""Work that only some steps do: late faults, rare ones, and those around the optimizer."""

import pytest
import torch
import torch.nn.functional as F

from tests.scenarios.lightning.ops_kit import Net, fit, only, op_findings


class Sometimes(Net):
    def __init__(self, when):
        super().__init__()
        self.when = when

    def training_step(self, batch, index):
        if self.when(self.current_epoch, index):
            batch[0].cpu().norm()
        return super().training_step(batch, index)


class CpuSGD(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for weight in self.param_groups[0]["params"]:
            weight -= (weight.grad.cpu() * 0.01).to(weight.device)
        return loss


def test_a_fault_that_begins_in_a_later_epoch():
    report = fit(Sometimes(lambda epoch, _: epoch >= 2), steps=6, epochs=4)
    assert only(report).severity == "warning"
    shares = [epoch.metrics["gpu/ops_on_gpu_pct"] for epoch in report.epochs]
    assert [share < 100 for share in shares] == [False, False, True, True]


def test_work_in_one_step_of_many_does_not_warn():
    for offset in range(4):  # whichever step is traced
        report = fit(Sometimes(lambda _, index, at=offset: index % 12 == at), steps=12, epochs=2)
        assert [found for found in op_findings(report) if found.severity == "warning"] == []


def test_work_in_every_second_step_warns():
    reports = [fit(Sometimes(lambda _, index, at=at: index % 2 == at)) for at in (0, 1)]
    assert "warning" in [found.severity for report in reports for found in op_findings(report)]


@pytest.mark.parametrize("accumulate", [1, 5])
def test_cpu_work_in_the_optimizer(accumulate):
    class Model(Net):
        def configure_optimizers(self):
            return CpuSGD(self.parameters())

    found = only(fit(Model(), steps=20, accumulate_grad_batches=accumulate))
    assert (found.code, found.severity) == ("cpu-op", "warning")
    assert "weight.grad.cpu()" in found.source


def test_cpu_work_in_the_optimizer_that_steps_less_often():
    class Alternating(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            return torch.optim.Adam(self.body.parameters()), CpuSGD(self.out.parameters())

        def training_step(self, batch, index):
            self.zero_grad()
            self.manual_backward(F.cross_entropy(self(batch[0]), batch[1]))
            self.optimizers()[index % 3 == 1].step()

    found = only(fit(Alternating(), steps=16))
    assert (found.code, found.severity) == ("cpu-op", "warning")
