"""Host code and syncs in the step, and the costs of work on the CPU."""

import time

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix

from tests.integration.kit import find, warnings
from tests.integration.kit_lightning import Net, fit, loader
from tests.integration.kit_time import blamed, printed, said, silent
from tools.device import DEVICE, gpu
from utilcallbacks.lightning import GPUMonitor


def search(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        sorted((number * 7919 % 1009 for number in range(300)), key=lambda number: -number)


def to_numpy(tensor):
    return tensor.detach().cpu().numpy()


def test_a_confusion_matrix_over_every_pixel(caplog):
    class Segmenter(Net):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            guesses = (self.body(batch) > 0).flatten().cpu().numpy()
            pixels = np.tile(guesses, 6000)
            self.counts = confusion_matrix(pixels, pixels[::-1])
            return loss

    finding = blamed(fit(Segmenter(0.01), 30), "host-code")
    assert "confusion_matrix" in finding.source
    assert finding.cost > 0.4
    assert "tensors on the device" in finding.advice
    assert "loader" not in said(finding)
    assert [word for word in printed(caplog) if word != "epoch"] == ["host-code", "verdict"]


def test_python_in_a_helper_is_one_finding_with_its_caller():
    finding = blamed(fit(Net(0.02, lambda net, loss: search(0.06)), 25), "host-code")
    assert finding.source.startswith("sorted(")
    assert "called from" in finding.message
    assert finding.cost == pytest.approx(2 / 3, abs=0.15)


def test_host_code_behind_queued_kernels_costs_nothing():
    silent(fit(Net(0.04, lambda net, loss: search(0.015)), 70))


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
            search(0.06)

    blamed(fit(Hooked(), 25), "host-code")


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


def test_what_one_step_does_is_not_a_fault():
    def plot_once(net, loss):
        loss.item()
        if net.global_step == 8:
            time.sleep(0.5)

    assert "host-code" not in warnings(fit(Net(0.06, plot_once), 20))


def test_a_comment_silences_host_code():
    def wanted(net, loss):
        time.sleep(0.06)  # utilcallbacks: ignore[host-code]

    silent(fit(Net(0.02, wanted), 25))


def test_host_code_is_found_without_tracing():
    report = fit(Net(0.02, lambda net, loss: search(0.06)), 25, monitor=GPUMonitor(trace_ops=False))
    blamed(report, "host-code")


class Masked(Net):
    fixed = False

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        for _ in range(3):
            gpu.launch(0.012)
            hidden = self.body(batch)
            kept = torch.where(hidden > 0, hidden, 0) if self.fixed else hidden[hidden > 0]
            time.sleep(0.006)
            loss = loss + kept.sum() / 1000
        return loss


def test_boolean_masks_with_host_work_after_each():
    finding = blamed(fit(Masked(0), 30), "host-sync/data-dependent-shape")
    assert "hidden[hidden > 0]" in finding.source
    assert "where" in finding.advice
    assert finding.cost == pytest.approx(0.4, abs=0.15)
    fixed = Masked(0.01)
    fixed.fixed = True
    silent(fit(fixed, 50))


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
            time.sleep(0.03)
            return loss + torch.from_numpy(values * 0).to(self.device).sum()

    finding = blamed(fit(Trip(0.03), 25), "host-transfer/round-trip")
    assert finding.cost == pytest.approx(0.5, abs=0.15)


def test_a_cpu_op_gets_its_cost_and_no_second_warning():
    class Spectral(Net):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            noise = torch.rand(400, 400, device=self.device)
            return loss + 0 * torch.linalg.svd(noise.cpu())[1][0].to(self.device)

    assert blamed(fit(Spectral(0.01), 35), "cpu-op/cpu-inputs").cost > 0.4


def test_one_call_that_holds_the_gil_throughout_is_blamed():
    def hold(net, loss):
        loss.item()
        sum(range(3_000_000))
        time.sleep(0.004)

    finding = find(fit(Net(0.004, hold), 70), "host-code")
    assert finding.source == "sum(range(3_000_000))"
