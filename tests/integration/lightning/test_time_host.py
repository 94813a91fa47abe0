"""Host code and syncs in a Lightning step, in virtual time."""

import time

import lightning.pytorch as pl
import pytest
import torch

from tests.integration.kit import find, warnings
from tests.integration.kit_lightning import Net, fit, loader
from tests.integration.kit_time import blamed, in_virtual_time, printed, said, sampled, silent
from tests.virtual.libraries import library_call
from tools.device import DEVICE, gpu

pytestmark = in_virtual_time

confusion_matrix = library_call("sklearn/metrics/_classification.py", "confusion_matrix")


def to_numpy(tensor):
    return tensor.detach().cpu().numpy()


def test_a_librarys_call_on_a_copy_from_the_gpu(caplog):
    def score(net, loss):
        net.guesses = (net.body.weight > 0).flatten().cpu().numpy()
        confusion_matrix(0.06)

    finding = blamed(fit(Net(0.02, score), 30), "host-code")
    assert finding.source == "confusion_matrix(0.06)"
    assert finding.cost == sampled(0.75)
    assert "sklearn" in finding.message
    assert "tensors on the device" in finding.advice
    assert "loader" not in said(finding)
    assert printed(caplog) == ["host-code", "epoch", "verdict"]


def test_a_copy_made_in_another_helper_merges_into_the_code_it_feeds():
    def score(net, loss):
        weights = to_numpy(net.body.weight)
        time.sleep(0.02)
        net.score = weights.mean()

    finding = blamed(fit(Net(0.03, score), 30), "host-code")
    assert finding.source == "time.sleep(0.02)"
    assert "copied from the GPU" in finding.message


def test_host_code_in_a_hook_of_the_module():
    class Hooked(Net):
        def on_before_optimizer_step(self, optimizer):
            time.sleep(0.06)

    finding = blamed(fit(Hooked(), 25), "host-code")
    assert finding.source == "time.sleep(0.06)"
    assert finding.cost == sampled(2 / 3)


def test_host_code_in_validation_is_not_blamed_on_validating():
    class Scored(Net):
        def validation_step(self, batch, index):
            outputs = to_numpy(self(batch))
            time.sleep(0.1)
            return outputs.mean()

    finding = blamed(fit(Scored(), 8, 4, epochs=3), "host-code")
    assert finding.source == "time.sleep(0.1)"
    assert "a validation" in finding.message


def test_host_code_in_a_custom_backward():
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            time.sleep(0.06)
            return gradient

    class Custom(Net):
        def forward(self, x):
            return Slow.apply(super().forward(x))

    assert blamed(fit(Custom(), 25), "host-code").source == "time.sleep(0.06)"


class Masked(Net):
    fixed = False

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        for _ in range(3):
            gpu.launch(0.036)
            hidden = self.body(batch)
            kept = torch.where(hidden > 0, hidden, 0) if self.fixed else hidden[hidden > 0]
            time.sleep(0.018)
            loss = loss + kept.sum() / 1000
        return loss


def test_boolean_masks_with_host_work_after_each():
    finding = blamed(fit(Masked(0), 20), "host-sync/data-dependent-shape")
    assert "hidden[hidden > 0]" in finding.source
    assert "where" in finding.advice
    assert finding.cost == sampled(1 / 3)
    fixed = Masked(0)
    fixed.fixed = True
    silent(fit(fixed, 20))


@pytest.mark.parametrize(
    ("cause", "wait"),
    [
        ("scalar-read", lambda loss: print(f"{loss:.3f}")),
        ("scalar-read", lambda loss: float(loss.detach())),
        ("scalar-read", lambda loss: loss.tolist()),
        ("explicit", lambda loss: torch.get_device_module(DEVICE).synchronize()),
    ],
    ids=["print", "float", "tolist", "synchronize"],
)
def test_a_sync_hides_the_host_code_that_it_exposes(cause, wait):
    def after(net, loss):
        wait(loss)
        time.sleep(0.015)

    finding = blamed(fit(Net(0.03, after), 30), f"host-sync/{cause}")
    assert finding.line == wait.__code__.co_firstlineno
    assert "host code at" in finding.message


def test_a_sync_with_nothing_to_expose_is_info():
    report = fit(Net(0.1, lambda net, loss: loss.item()), 15)
    silent(report)
    assert find(report, "host-sync").severity == "info"


def test_the_progress_bars_read_is_told_beside_what_it_exposes():
    net = Net(0.03, lambda net, loss: net.log("loss", loss, prog_bar=True))
    bar = [pl.callbacks.TQDMProgressBar()]
    report = fit(net, loader(30, 0.02), callbacks=bar, enable_progress_bar=True)
    assert [name.partition("/")[0] for name in warnings(report)] == ["input-bound"]
    assert "progress bar" in find(report, "host-sync").message


def test_a_round_trip_costs_the_code_between_its_copies():
    class Trip(Net):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            values = self.body(batch).detach().cpu().numpy()
            time.sleep(0.3)
            return loss + torch.from_numpy(values * 0).to(self.device).sum()

    finding = blamed(fit(Trip(0.3), 12), "host-transfer/round-trip")
    assert finding.cost == sampled(0.5)
