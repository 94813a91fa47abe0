"""Second fits, resumed fits, failures, records, `fail_on` and `ignore`."""

import json
import signal

import lightning.pytorch as pl
import pytest
import torch

import utilcallbacks
from tests.integration.forks import run_forked
from tests.integration.kit import untimed_warnings, whole
from tests.integration.kit_lightning import Net, fit, loader, trainer
from tests.marks import needs
from utilcallbacks.lightning import GPUMonitor


def numbers(report):
    return [epoch.epoch for epoch in report.epochs]


def raising(error, step=14):
    def after(module, loss):
        if module.global_step == step:
            raise error

    return Net(0, after)


def on_the_cpu(module, loss):
    torch.linalg.svdvals(module.body.weight.detach().cpu())


def test_each_fit_has_its_own_report_and_record(tmp_path):
    monitor = GPUMonitor(output_dir=tmp_path / "new folder")
    assert monitor.report is None
    first = fit(Net(0, on_the_cpu), monitor=monitor, epochs=2)
    second = fit(Net(0), monitor=monitor)
    assert (numbers(first), first.verdict.ran_on) == ([0, 1], "mixed")
    assert (numbers(second), second.verdict.ran_on) == ([0], "gpu")
    assert utilcallbacks.load(first.path).to_dict() == first.to_dict()
    assert utilcallbacks.load(tmp_path / "new folder") == second
    assert json.loads(json.dumps(first.to_dict(), allow_nan=False))["findings"][0]["line"]


def test_a_report_taken_mid_fit_stays_as_it_was():
    monitor, taken = GPUMonitor(), []
    net = Net(0, lambda module, loss: module.global_step == 15 and taken.append(monitor.report))
    fit(net, monitor=monitor, epochs=3)
    assert (numbers(taken[0]), taken[0].outcome) == ([0], "unfinished")
    assert taken[0].time.steady_s < monitor.report.time.steady_s


def test_no_file_is_written_by_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert fit(Net(0)).path is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "stop",
    [
        pytest.param({"epochs": 2}, marks=needs("lightning", "2.6", "may repeat a step")),
        {"epochs": 5, "max_steps": 25},
    ],
)
def test_a_resumed_fit_goes_on_counting(tmp_path, stop):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=5)
    fit(Net(0), callbacks=[saver], enable_checkpointing=True, **stop)
    monitor = GPUMonitor()
    trainer([monitor], epochs=4).fit(Net(0), loader(10), ckpt_path=saver.best_model_path)
    assert numbers(whole(monitor.report)) == [2, 3]


@pytest.mark.parametrize(
    ("error", "seen", "outcome"),
    [(ValueError("mine"), ValueError, "failed"), (KeyboardInterrupt(), SystemExit, "interrupted")],
)
@pytest.mark.parametrize("step", [2, 14], ids=["traced", "later"])
def test_a_failed_fit_leaves_a_report(tmp_path, error, seen, outcome, step):
    monitor, handler = GPUMonitor(output_dir=tmp_path), signal.getsignal(signal.SIGINT)
    with pytest.raises(seen):
        fit(raising(error, step), monitor=monitor, epochs=3)
    signal.signal(signal.SIGINT, handler)  # Lightning ignores Ctrl-C after the first
    report = whole(monitor.report)
    assert (numbers(report), report.outcome) == ([0] * (step > 10), outcome)
    assert report.verdict.ran_on == "gpu"
    assert utilcallbacks.load(tmp_path) == report
    assert not torch.autograd._profiler_enabled()


def test_a_failed_sanity_check_leaves_a_report():
    net, monitor = Net(0), GPUMonitor()
    net.validation_step = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        fit(net, 5, 5, monitor, num_sanity_val_steps=1)
    assert (whole(monitor.report).outcome, monitor.report.verdict.ran_on) == ("failed", "gpu")
    assert not monitor.report.findings


def test_a_fit_that_fails_in_its_set_up_does_not_keep_the_last_report():
    def too_big():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9.00 GiB.")

    net, monitor = Net(0), GPUMonitor()
    fit(Net(0), monitor=monitor)
    net.configure_optimizers = too_big
    with pytest.raises(torch.OutOfMemoryError):
        fit(net, monitor=monitor)
    report = monitor.report
    assert (report.outcome, report.verdict.ran_on, numbers(report)) == ("failed", "unknown", [])
    assert [finding.code for finding in report.findings] == ["out-of-memory"]


def test_an_epoch_that_a_hook_cuts_short():
    net = Net(0)
    net.on_train_batch_start = lambda batch, index: -1 if index == 2 else None
    assert numbers(fit(net, epochs=3)) == [0, 1, 2]
    assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize("fail_on", ["cpu-op", "warning"])
def test_fail_on_stops_the_fit_at_once(fail_on):
    net, monitor = Net(0, on_the_cpu), GPUMonitor(fail_on=[fail_on])
    with pytest.raises(
        utilcallbacks.FindingError, match=r"\[cpu-op\].*test_life_cycle.py"
    ) as caught:
        fit(net, 100, monitor=monitor)
    assert net.global_step < 10
    assert caught.value.findings[0].code == monitor.report.findings[0].code == "cpu-op"


def test_fail_on_lets_other_findings_and_ignored_ones_pass():
    assert untimed_warnings(fit(Net(0, on_the_cpu), monitor=GPUMonitor(fail_on="throttled")))
    report = fit(Net(0, on_the_cpu), monitor=GPUMonitor(fail_on="warning", ignore=["cpu-op"]))
    assert (untimed_warnings(report), report.verdict.ran_on) == ([], "gpu")


def test_not_verbose_keeps_warnings_only(caplog):
    fit(Net(0, on_the_cpu), monitor=GPUMonitor(verbose=False), epochs=2)
    assert [r.levelname for r in caplog.records if r.name == "utilcallbacks"] == ["WARNING"]


@pytest.mark.simulated
def test_after_kill_9_the_record_holds_every_finished_epoch(tmp_path):
    source = """
        import os
        from tests.integration.kit_lightning import *
        net = Net(0, lambda module, loss: module.global_step == 30 and os.kill(os.getpid(), 9))
        fit(net, monitor=GPUMonitor(output_dir="records"), epochs=9)
    """
    assert run_forked(tmp_path, source).returncode == -9
    report = utilcallbacks.load(tmp_path / "records")
    assert (numbers(report), report.outcome) == ([0, 1, 2], "unfinished")
