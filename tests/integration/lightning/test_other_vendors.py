"""Whole fits whose readings come from AMD's files or Apple's registry, in virtual time.

The simulated GPU does the work, and those show its load over the last 10 ms.
"""

import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.integration.kit_lightning import Net, fit, loader, paced
from tests.integration.kit_time import blamed, in_virtual_time
from tests.unit.hardware.fakes import use_simulated_iokit
from tools.device import gpu
from tools.simgpu.amdgpu import Card
from tools.simgpu.iokit import Registry
from utilcallbacks.engines.torch.devices import Gpus
from utilcallbacks.hardware.amd.handle import AmdHandle
from utilcallbacks.records.placement import Device
from utilcallbacks.records.units import GIB, MIB

pytestmark = in_virtual_time

PERIOD_S = 0.01


def follow_load(clock, publish):
    before = gpu.stats()["busy_s"]

    def update():
        nonlocal before
        busy_s = gpu.stats()["busy_s"]
        publish(min(round(100 * (busy_s - before) / PERIOD_S), 100))
        before = busy_s

    clock.every(PERIOD_S, update)


def describe_as(monkeypatch, **fields):
    properties = torch.sim.get_device_properties()
    vars(properties).update(fields)
    monkeypatch.setattr(torch.sim, "get_device_properties", lambda device=None: properties)


@pytest.fixture
def radeon(nvml, virtual_time, monkeypatch, tmp_path):
    monkeypatch.setattr("utilcallbacks.hardware.amd.backend.ROOT", tmp_path)
    monkeypatch.setattr(torch.version, "hip", "6.4.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)  # torch 2.6 would now ask amdsmi
    describe_as(monkeypatch, name="Radeon", pci_domain_id=0, pci_bus_id=0xC1, pci_device_id=0)
    nvml.put("fail.nvmlInitWithFlags", 12)
    Card(tmp_path, "0000:03:00.0", {"gpu_busy_percent": 3, "mem_info_vram_used": GIB})
    card = Card(tmp_path, "0000:c1:00.0")
    follow_load(virtual_time, lambda pct: card.put("gpu_busy_percent", pct))


@pytest.fixture
def mac(virtual_time, monkeypatch):
    use_simulated_iokit(monkeypatch)
    monkeypatch.setattr("utilcallbacks.engines.torch.devices._OTHER_VENDORS", ("sim",))
    describe_as(monkeypatch, name="Metal")
    registry = Registry()
    registry.put("Device Utilization %", 0)
    registry.put("Alloc system memory", 512 * MIB)
    follow_load(virtual_time, lambda pct: registry.put("Device Utilization %", pct))
    with gpu.like_mps():
        yield registry


def rest(module, loss):
    torch.sim.synchronize()
    time.sleep(0.12)


def test_a_healthy_fit_on_amd(radeon, caplog):
    report = fit(Net(0.1), 60)
    metrics = report.epochs[0].metrics
    assert metrics["gpu/util_pct"] > 95
    assert metrics["gpu/mem_device_mib"] == 3 * GIB / MIB
    assert "(Radeon, 24.0 GiB)" in caplog.text
    assert report.findings == []


def test_a_healthy_fit_on_a_mac(mac, caplog):
    report = fit(Net(0.1), 60)
    metrics = report.epochs[0].metrics
    assert metrics["gpu/util_pct"] > 95
    assert metrics["gpu/mem_device_mib"] == 512
    assert "(Apple M2, " in caplog.text
    assert [(found.code, found.cause) for found in report.findings] == [
        ("readings-limited", "unified-memory")
    ]
    assert (mac.live_objects, mac.misuses) == (0, 0)


@pytest.mark.parametrize("machine", ["radeon", "mac"])
def test_steps_that_take_as_long_as_a_poll_are_not_always_seen_at_one_point(request, machine):
    request.getfixturevalue(machine)
    report = fit(Net(0.08, rest), 15, epochs=5)
    metrics = [epoch.metrics for epoch in report.epochs]
    assert [f["gpu/util_pct"] for f in metrics] == pytest.approx([40] * 5, abs=6)
    assert max(f["gpu/idle_pct"] for f in metrics) < 10  # the load is steady


@pytest.mark.parametrize("machine", ["radeon", "mac"])
def test_a_slow_loader_is_found_with_its_cost(request, machine):
    request.getfixturevalue(machine)
    report = fit(Net(0.03, paced), loader(300, 0.07))
    assert report.epochs[0].metrics["gpu/util_pct"] == pytest.approx(30, abs=3)
    assert blamed(report, "input-bound/no-workers").cost == pytest.approx(0.7, abs=0.05)


@pytest.mark.parametrize("machine", ["radeon", "mac"])
@pytest.mark.parametrize("holds_gil", [True, False])
def test_polls_that_a_call_puts_off_give_no_utilization(request, virtual_time, machine, holds_gil):
    """The GPU works for 35 of the call's 50 ms, but a poll that waits for the GIL finds it idle."""

    def parse(module, loss):
        (virtual_time.hold_gil if holds_gil else time.sleep)(0.05)
        loss.item()

    request.getfixturevalue(machine)
    report = fit(Net(0.035, parse), 100, epochs=2)
    utilization = [epoch.metrics["gpu/util_pct"] for epoch in report.epochs]
    assert utilization == ([None] * 2 if holds_gil else pytest.approx([70] * 2, abs=5))
    assert ("held-up" in [found.cause for found in report.findings]) == holds_gil
    assert max(found.cost or 0 for found in report.findings) < 0.35


def test_the_estimate_takes_over_from_polls_that_a_loader_puts_off(radeon, virtual_time):
    data = loader(100, 0.05, work=virtual_time.hold_gil)
    last = fit(Net(0.035), data, epochs=2).epochs[-1].metrics
    assert last["gpu/util_pct"] is None
    assert last["gpu/util_estimate_pct"] == pytest.approx(70, abs=10)


def test_calls_that_hold_the_gil_behind_a_busy_gpu_leave_the_polls_be(radeon, virtual_time):
    report = fit(Net(0.1, lambda *_: virtual_time.hold_gil(0.05)), 60)
    assert report.epochs[0].metrics["gpu/util_pct"] > 95
    assert report.findings == []


def test_torchs_mps_device(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 5 * GIB)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: GIB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 2 * GIB)
    gpus = Gpus(["mps:0"])
    assert gpus.described == (Device("mps:0", total_bytes=5 * GIB, nvidia=False),)
    assert (gpus.allocator().in_use_bytes, gpus.allocator().reserved_bytes) == (GIB, 2 * GIB)


def test_torchs_xpu_device_has_no_number_that_hip_could_be_asked_for(monkeypatch):
    properties = SimpleNamespace(name="Intel Arc B580", total_memory=12 * GIB, uuid="8680")
    module = SimpleNamespace(get_device_properties=lambda device: properties)
    monkeypatch.setattr("utilcallbacks.engines.torch.devices.module_of", lambda device: module)
    expected = Device("xpu:1", "Intel Arc B580", 12 * GIB, uuid="8680", nvidia=False)
    assert Gpus(["xpu:1"]).described == (expected,)


def test_what_other_programs_hold_on_a_mac_is_not_this_runs_pressure(mac, monkeypatch):
    ram = psutil.virtual_memory()._replace(total=16 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: ram)
    mac.put("Alloc system memory", 9 * GIB)
    report = fit(Net(0.1, lambda *_: torch.empty(GIB, dtype=torch.uint8, device="sim")), 60)
    assert report.epochs[0].metrics["gpu/mem_device_mib"] == 9 * GIB / MIB
    assert [found.code for found in report.findings] == ["readings-limited"]
    assert report.epochs[0].metrics["gpu/ops_on_gpu_pct"] == 100  # there was room to trace a step


def test_firmware_that_always_reads_100_is_not_believed(radeon, monkeypatch):
    monkeypatch.setattr(AmdHandle, "utilization_pct", lambda handle: 100)
    report = fit(Net(0.03, paced), loader(100, 0.07), epochs=2)
    assert [epoch.metrics["gpu/util_pct"] for epoch in report.epochs] == [None, None]
    assert report.epochs[1].metrics["gpu/util_estimate_pct"] == pytest.approx(30, abs=10)
    assert blamed(report, "input-bound/no-workers").cost == pytest.approx(0.7, abs=0.05)
