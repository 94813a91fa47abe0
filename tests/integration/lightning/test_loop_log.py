"""The `log` function of a hand-written loop's monitor."""

import pickle
import threading

import pytest

from tests.integration.kit import CORE_METRICS, PEAK_MARK, whole
from tests.integration.lightning.loop_kit import Job, counts, loader
from utilcallbacks.monitor import launcher
from utilcallbacks.monitor.options import Options
from utilcallbacks.torch import GPUMonitor


def train(job=None, epochs=2, steps=6, **options):
    job = job or Job()
    with GPUMonitor(*job.parts, **options) as monitor:
        for _ in range(epochs):
            job.train(monitor.epoch(loader(steps)))
    return monitor


def measured(epoch):
    return {key: value for key, value in epoch.metrics.items() if value is not None}


@pytest.mark.parametrize("metrics", ["core", "all"])
def test_it_gets_each_epochs_metrics_as_floats(metrics):
    rows = []
    report = whole(train(log=rows.append, metrics=metrics).report)
    assert len(rows) == 2 and rows == [measured(epoch) for epoch in report.epochs]
    assert {type(value) for row in rows for value in row.values()} == {float}
    assert (set(rows[-1]) - {PEAK_MARK} <= CORE_METRICS) == (metrics == "core")


def test_it_is_not_called_without_metrics():
    rows = []
    train(log=rows.append, metrics="none", report_interval=0.001)
    assert rows == []


def test_it_gets_a_row_with_each_interim_line_on_the_training_thread(caplog):
    threads = []
    train(
        Job(0.02), 1, 40, log=lambda _: threads.append(threading.get_ident()), report_interval=0.1
    )
    assert threads == [threading.get_ident()] * caplog.text.count("epoch 0")
    assert len(threads) > 1


def test_it_may_change_its_dict():
    assert whole(train(log=dict.clear).report).epochs[-1].metrics["gpu/weights_on_gpu_pct"] == 100


def test_one_that_raises_is_turned_off_and_reported(caplog):
    calls = []

    def log(row):
        calls.append(row)
        raise ConnectionError("tracker is down")

    report = train(log=log).report
    assert len(calls) == 1 and counts(report) == (2, 12, 0)
    assert caplog.text.count("turned off logging to the `log` function") == 1
    assert "ConnectionError: tracker is down" in caplog.text


def test_it_has_to_be_callable():
    with pytest.raises(TypeError, match="log must be a function"):
        GPUMonitor(*Job().parts, log="wandb")


def test_a_monitor_with_a_lambda_can_be_pickled():
    job, rows = Job(), []
    with GPUMonitor(*job.parts, log=lambda row: rows.append(row)) as monitor:
        assert pickle.loads(pickle.dumps(monitor)).report is None
        job.train(monitor.epoch(loader(6)))
    assert len(rows) == 1


def test_the_run_command_leaves_it_on_without_its_metrics_option(tmp_path, monkeypatch):
    for name, value in launcher.variables(tmp_path, Options(metrics="none")).items():
        monkeypatch.setenv(name, value)
    rows = []
    train(log=rows.append)
    assert len(rows) == 2
