"""Each epoch's metrics, against the simulated GPU's own truth, in virtual time."""

import time

import lightning.pytorch as pl
import pytest
import torch

from tests.integration.kit import CORE_METRICS, PEAK_MARK, find, warnings
from tests.integration.kit_lightning import Net, fit, loader
from tests.integration.kit_time import in_virtual_time
from tools.device import DEVICE, gpu
from utilcallbacks.lightning import GPUMonitor

pytestmark = in_virtual_time

MIB = 1 << 20


class Truth(pl.Callback):
    def __init__(self):
        self.util = []

    def on_train_start(self, *_):
        self.before = gpu.stats()

    def on_train_epoch_end(self, *_):
        now, before = gpu.stats(), self.before
        self.util.append(100 * (now["busy_s"] - before["busy_s"]) / (now["now"] - before["now"]))
        self.before = now


def rest(seconds):
    def after(module, loss):
        torch.get_device_module(DEVICE).synchronize()
        time.sleep(seconds)

    return after


@pytest.mark.parametrize(
    ("busy_s", "idle_s", "steps", "epochs", "within"),
    [(0.2, 0, 10, 2, 1), (0.1, 0.1, 10, 2, 1), (0.25, 0.75, 2, 2, 6), (0.3, 0.7, 5, 1, 3)],
    ids=["busy", "steady", "spiky", "long-spiky"],
)
def test_utilization(busy_s, idle_s, steps, epochs, within):
    truth = Truth()
    report = fit(Net(busy_s, rest(idle_s)), steps, callbacks=[truth], epochs=epochs)
    metrics = [epoch.metrics for epoch in report.epochs]
    assert [f["gpu/util_pct"] for f in metrics] == pytest.approx(truth.util, abs=within)
    assert (metrics[-1]["gpu/idle_pct"] > 30) == (idle_s > 0.5)


@pytest.mark.parametrize("key", ["mig", "fail.nvmlInitWithFlags"])
@pytest.mark.parametrize(
    ("after", "batch_s"), [(None, 0.01), (None, 0.08), (rest(0), 0.015), (rest(0.04), 0)]
)
def test_the_estimate_where_the_driver_gives_no_utilization(nvml, key, after, batch_s):
    nvml.put(key, 1)
    truth = Truth()
    report = fit(Net(0.03, after), loader(60, batch_s), callbacks=[truth], epochs=2)
    metrics = [epoch.metrics for epoch in report.epochs]
    assert [f["gpu/util_estimate_pct"] for f in metrics] == pytest.approx(truth.util, abs=10)
    assert [f["gpu/util_pct"] for f in metrics] == [None, None]


@pytest.mark.parametrize(
    ("order", "is_known"),
    [
        ("launch hold read", False),
        ("launch read hold", True),
        ("hold upload launch read", True),
        ("read launch hold", False),
    ],
)
def test_the_estimate_beside_a_call_that_holds_the_gil(nvml, virtual_time, order, is_known):
    """Such a call may hide the GPU's work, unless it comes between a sync and the next launch."""

    class Parsing(Net):
        def training_step(self, batch, index):
            if order == "hold upload launch read":
                virtual_time.hold_gil(0.05)
                torch.ones(3).to(DEVICE)
            loss = self(batch).sum()
            if order == "read launch hold":
                loss.item()
            self.manual_backward(loss)
            gpu.launch(0.04)
            if order in ("launch hold read", "read launch hold"):
                virtual_time.hold_gil(0.05)
            if order != "read launch hold":
                loss.item()
            if order == "launch read hold":
                virtual_time.hold_gil(0.05)

    nvml.put("mig", 1)
    model = Parsing()
    model.automatic_optimization = False
    truth = Truth()
    report = fit(model, 60, callbacks=[truth], epochs=2)
    estimates = [epoch.metrics["gpu/util_estimate_pct"] for epoch in report.epochs]
    assert estimates == (pytest.approx(truth.util, abs=10) if is_known else [None, None])
    (parsing,) = (found for found in report.findings if found.code == "host-code")
    assert (parsing.cost is not None) == is_known
    assert ("waits up to" in parsing.message) != is_known


def test_the_log_of_a_healthy_run(caplog):
    report = fit(Net(0.06), loader(12, 0.035), epochs=2)
    first, *epochs, verdict = [r.message for r in caplog.records if r.name == "utilcallbacks"]
    assert f"training on {DEVICE}:0" in first
    assert "all 289 weights" in first
    for line, epoch in zip(epochs, report.epochs, strict=True):
        assert f"epoch {epoch.epoch} | GPU {epoch.metrics['gpu/util_pct']:.0f}%" in line
    assert verdict.startswith("verdict: ran on the GPU (100% of weights")
    assert (report.verdict.ran_on, report.verdict.bottleneck, warnings(report)) == ("gpu", None, [])
    assert set(report.epochs[1].metrics) - {PEAK_MARK} == CORE_METRICS
    assert report.epochs[1].metrics["gpu/step_ms"] == pytest.approx(60)


def test_memory_is_three_metrics_and_a_peak_inside_a_step_counts():
    def spike(module, loss):
        if module.current_epoch == 0 and module.global_step == 6:
            torch.empty(300 * MIB, dtype=torch.uint8, device=DEVICE)

    gpu.set_caching(True)
    first, second = (e.metrics for e in fit(Net(0.05, spike), loader(10, 0.05), epochs=2).epochs)
    assert 300 <= first["gpu/mem_peak_mib"] < 380
    assert second["gpu/mem_peak_mib"] == first["gpu/mem_peak_mib"]  # its own cannot be known
    assert second["gpu/mem_reserved_mib"] >= 300
    assert second["gpu/mem_device_mib"] > second["gpu/mem_reserved_mib"] + 100
    assert torch.get_device_module(DEVICE).max_memory_allocated() >= 300 * MIB  # never reset


def test_a_peak_from_before_the_fit_does_not_count():
    torch.empty(300 * MIB, dtype=torch.uint8, device=DEVICE)
    assert fit().epochs[0].metrics["gpu/mem_peak_mib"] < 80


def test_each_metric_is_from_the_gpu_that_trains(nvml):
    gpu.set_nvml_index(2)
    try:
        for key, value in {"0.gpu": 3, "0.used": 5 << 30, "1.gpu": 40, "1.used": 6 << 30}.items():
            nvml.put(key, value)
        report = fit(Net(0.2, rest(0)), 10)
    finally:
        gpu.set_nvml_index(0)
    assert report.epochs[0].metrics["gpu/util_pct"] > 99
    assert report.epochs[0].metrics["gpu/mem_device_mib"] < 1024
    assert not warnings(report)


def test_all_metrics_without_an_energy_counter(nvml):
    nvml.put("fail.nvmlDeviceGetTotalEnergyConsumption", 3)
    report = fit(Net(0.1, rest(0)), 12, monitor=GPUMonitor(metrics="all"))
    metrics = report.epochs[0].metrics
    for key in ("power_w", "energy_j", "temperature_c", "sm_clock_mhz", "util_p90_pct"):
        assert metrics[f"gpu/{key}"] > 0
    assert metrics["host/ram_mib"] > 100
    assert not warnings(report)


class Split(Net):
    def on_train_start(self):
        self.body.cpu()

    def forward(self, x):
        return self.head(self.body(x.cpu()).to(x.device))


def test_weights_are_counted_by_bytes_and_the_layer_is_named():
    report = fit(Split())
    assert report.epochs[0].metrics["gpu/weights_on_gpu_pct"] == pytest.approx(100 * 17 / 289)
    assert warnings(report) == ["cpu-tensor/weight"]
    assert (find(report, "cpu-tensor").layer, report.verdict.ran_on) == ("body", "mixed")


def test_frozen_lazy_and_tied_weights_are_no_finding():
    net = Net()
    net.body.requires_grad_(False)
    net.unused = torch.nn.LazyLinear(4)
    net.tied = net.head
    report = fit(net)
    assert report.epochs[0].metrics["gpu/weights_on_gpu_pct"] == 100
    assert not warnings(report)
