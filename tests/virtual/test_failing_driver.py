"""A driver whose utilization is stuck, or stops coming."""

import pytest

from tests.integration.kit import find, warnings
from tests.integration.kit_time import sampled
from tests.virtual.fake_gpu import FakeGpu
from tests.virtual.test_estimate import rests


@pytest.fixture
def driver(monkeypatch):
    """Passes each of the driver's readings through a function."""
    true_pct = FakeGpu.utilization_pct

    def distort(change):
        monkeypatch.setattr(FakeGpu, "utilization_history", lambda gpu, max_age_s: [])
        monkeypatch.setattr(FakeGpu, "utilization_pct", lambda gpu: change(true_pct(gpu)))

    return distort


def utilization(report):
    return [epoch.metrics["gpu/util_pct"] for epoch in report.epochs]


def test_0_percent_is_not_believed_of_a_gpu_with_work_queued(torch, driver, caplog):
    driver(lambda pct: 0)
    report = torch.fit(rests(torch, 0.1, 0), 30, epochs=2, metrics="all")
    assert (utilization(report), report.idle, warnings(report)) == ([None, None], [], [])
    assert report.epochs[1].metrics["gpu/util_p50_pct"] is None
    assert "busy" not in report.verdict.summary
    assert "reads 0% while the GPU has work queued" in caplog.text


def test_costs_then_come_from_the_stream(torch, driver):
    driver(lambda pct: 0)
    report = torch.fit(rests(torch, 0.06, 0.04), 60)
    assert find(report, "host-sync").cost == sampled(0.4)


def test_0_percent_is_believed_of_a_gpu_that_hardly_works(torch):
    report = torch.fit(rests(torch, 0.0001, 0.1), 30, epochs=2)
    assert utilization(report) == [0, 0]
    assert "readings-limited" not in {finding.code for finding in report.findings}


def test_a_driver_that_comes_to_life_is_believed(torch, driver):
    driver(lambda pct: pct if torch.epoch else 0)
    report = torch.fit(rests(torch, 0.1, 0), 100, epochs=3)
    assert utilization(report)[::2] == [None, 100]
    assert "all that was measured" in report.verdict.summary


def test_the_verdict_covers_only_the_time_for_which_the_driver_answered(torch, driver):
    driver(lambda pct: pct if torch.step < 100 else None)
    report = torch.fit(rests(torch, 0.05, 0.05), 400)
    assert "busy 50% of 9.7 s, all that was measured of 40.0 s." in report.verdict.summary
    assert report.idle == []


def test_one_that_answers_throughout_covers_the_run(torch, driver):
    driver(lambda pct: pct)
    report = torch.fit(rests(torch, 0.05, 0.05), 400)
    assert "busy 50% of 40.0 s." in report.verdict.summary
    assert sum(entry.share for entry in report.idle) == pytest.approx(0.5, abs=0.01)
