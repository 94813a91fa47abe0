"""Work that only some steps do: late faults, rare ones, and those around the optimizer."""

import pytest
import torch
import torch.nn.functional as F

from tests.integration.lightning.ops_kit import (
    WIDTH,
    Head,
    Net,
    fit,
    is_traced,
    only,
    op_findings,
    ops_on_gpu,
)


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


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 3},
        {"steps": 1, "epochs": 4},
        {"steps": 5, "accumulate_grad_batches": 8},
        {"fast_dev_run": True},
        {"fast_dev_run": 2},
    ],
    ids=str,
)
def test_a_short_fit(options):
    found = only(fit(Sometimes(lambda *_: True), **options))
    assert (found.code, found.severity) == ("cpu-op", "warning")


def test_a_cache_that_the_only_step_fills_is_no_finding():
    def caches(self, h):
        if self.mask is None:
            self.mask = torch.ones(WIDTH, WIDTH).triu().to(h.device)
        return h @ self.mask

    report = fit(Net(Head(caches, mask=None)), fast_dev_run=True)
    assert (op_findings(report), ops_on_gpu(report)) == ([], 100)
    assert "may be set-up" in report.verdict.summary


def test_a_fit_that_ends_before_a_trace_says_so():
    report = fit(Sometimes(lambda *_: True), steps=2)
    assert (op_findings(report), ops_on_gpu(report)) == ([], None)
    assert "Not seen: ops" in report.verdict.summary


@pytest.mark.parametrize("step", [0, 4], ids=["first", "last"])
def test_work_at_either_end_of_short_epochs_is_no_finding(step):
    assert op_findings(fit(Sometimes(lambda _, index: index == step), steps=5, epochs=4)) == []


def test_few_steps_are_traced_and_ever_fewer():
    traced = []

    class Model(Net):
        def forward(self, x):
            if is_traced():
                traced.append((self.current_epoch, self.training))
            return super().forward(x)

    fit(Model(), steps=3, validation=2, epochs=30)
    for training in (True, False):
        epochs = [epoch for epoch, mode in traced if mode == training]
        assert set(range(10)) <= set(epochs)
        assert 3 <= sum(epoch >= 10 for epoch in epochs) <= 10


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("on_the_cpu", [True, False])
def test_augmentation_after_the_batch_transfer(on_the_cpu, accumulate):
    class Augmenting(Net):
        def on_after_batch_transfer(self, batch, index):
            x = batch[0].cpu() if on_the_cpu else batch[0]
            return (x.flip(1) * 2).to(batch[0].device), batch[1]

    found = op_findings(fit(Augmenting(), 15, validation=3, accumulate_grad_batches=accumulate))
    assert [(f.code, f.severity) for f in found] == [("cpu-op", "warning")] * on_the_cpu
