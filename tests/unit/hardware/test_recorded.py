"""An epoch's utilization, from what an H100's driver had published when the load ended."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from utilcallbacks.collectors.gpu import GpuAggregator
from utilcallbacks.hardware.utilization import Utilization
from utilcallbacks.records.gpus import Gpu
from utilcallbacks.records.placement import Device

LINES = (Path(__file__).parents[2] / "recorded/nvml.jsonl").read_text().splitlines()
LOADS = [load for load in map(json.loads, LINES) if load["true_busy_pct"] and load["seconds"] >= 2]
START = 1000.0


def epoch_util(load, history, phase):
    series = Utilization()
    end = load["seconds"]
    due = -0.3 + phase
    for at, pct in load["polled"]:
        if due <= at <= end:
            series.add_poll(START + at, pct)
            due += 0.2
    if history:
        series.add_history([(START + at, pct) for at, pct in load["history"] if at <= end])
    reader = SimpleNamespace(utilization=series, gpu=Gpu(Device("cuda:0")), latest=None)
    return (
        GpuAggregator(SimpleNamespace(readers=[reader], is_sparse=False), START)
        .epoch(START + end)["cuda:0"]
        .util_pct
    )


@pytest.mark.parametrize("phase", [0, 0.05, 0.1, 0.15])
@pytest.mark.parametrize("history", [True, False], ids=["history", "polled"])
@pytest.mark.parametrize("load", LOADS, ids=lambda load: load["run"])
def test_the_mean_is_within_six_points(load, history, phase):
    assert epoch_util(load, history, phase) == pytest.approx(load["true_busy_pct"], abs=6)


def test_no_reading_is_not_zero():
    assert epoch_util({"seconds": 2, "polled": [], "history": []}, True, 0) is None
