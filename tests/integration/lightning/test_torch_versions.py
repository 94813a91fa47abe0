"""What differs between versions and builds of torch. `tox -e oldest` runs this on the oldest."""

import contextlib
import gc
import itertools
import sys

import pytest
import torch

from tests.integration import kit_lightning
from tests.integration.lightning.ops_kit import Head, Net, fit
from tests.marks import not_on_simcuda
from tools.device import DEVICE
from utilcallbacks.engines.torch.devices import Gpus
from utilcallbacks.lightning import GPUMonitor


@not_on_simcuda("runs torch.cuda, whose `device` class this replaces")
def test_reading_the_memory_cap_leaves_the_current_device(monkeypatch):
    module, current = torch.get_device_module(DEVICE), ["the user's"]

    def fraction(device):  # as torch 2.6 does on CUDA
        current[0] = device
        return 0.5

    @contextlib.contextmanager
    def guard(device):
        before = current[0]
        yield
        current[0] = before

    monkeypatch.setattr(module, "get_per_process_memory_fraction", fraction, raising=False)
    monkeypatch.setattr(module, "device", guard)
    cards = Gpus([f"{DEVICE}:0"])
    assert cards.allocator().limit_bytes == cards.described[0].total_bytes // 2
    assert current == ["the user's"]


def test_flat_and_nested_allocator_metrics_agree(monkeypatch):
    kept = torch.empty(1 << 20, dtype=torch.uint8, device=DEVICE)
    cards = Gpus([str(kept.device)])
    nested = cards.allocator()
    module = torch.get_device_module(DEVICE)
    monkeypatch.delattr(module, "memory_stats_as_nested_dict", raising=False)
    assert cards.allocator() == nested
    assert nested.in_use_bytes >= 1 << 20


def test_a_plugged_in_allocator_costs_only_its_own_metrics(monkeypatch):
    def refuse(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    for name in ("get_per_process_memory_fraction", "memory_stats", "memory_stats_as_nested_dict"):
        monkeypatch.setattr(torch.get_device_module(DEVICE), name, refuse, raising=False)
    # The epoch outlasts a few of the driver's readings.
    metrics = kit_lightning.fit(train=40).epochs[0].metrics
    assert metrics["gpu/mem_peak_mib"] is None
    assert metrics["gpu/mem_device_mib"] > 0


@pytest.mark.parametrize("failing_call", [14, None])
def test_no_event_outlives_the_fit(monkeypatch, failing_call):
    """On CUDA, a forked worker that collects an event of its parent's aborts."""
    module, events, calls = torch.get_device_module(DEVICE), [], itertools.count()
    make = module.Event

    def event(**options):
        events.append(make(**options))
        return events[-1]

    def step(_, h):
        if next(calls) == failing_call:
            raise ValueError
        return h

    monkeypatch.setattr(module, "Event", event)
    monitor = GPUMonitor()
    gc.disable()
    try:
        with contextlib.suppress(ValueError):
            fit(Net(Head(step)), steps=20, monitor=monitor)
        events.append(make())
        *ours, unheld = map(sys.getrefcount, events)
    finally:
        gc.enable()
    assert set(ours) == {unheld}
