"""The watchdog speaks while the run hangs, and not for what is rightly slow."""

import time

import lightning.pytorch as pl
import pytest

from tests.integration.kit import find
from tests.integration.kit_lightning import Net, fit, loader
from utilcallbacks.lightning import GPUMonitor


def stalls(*args, **options):
    report = fit(*args, monitor=GPUMonitor(stall_timeout=0.6), **options)
    return report if "stalled" in [finding.code for finding in report.findings] else None


def hang_until_told(caplog):
    deadline = time.monotonic() + 10
    while "[stalled]" not in caplog.text and time.monotonic() < deadline:
        time.sleep(0.2)


def test_a_hang_in_a_step_is_named_while_it_lasts(caplog):
    report = stalls(
        Net(0, lambda module, loss: module.global_step == 6 and hang_until_told(caplog))
    )
    finding = find(report, "stalled")
    assert (finding.file, finding.source) == (__file__, "time.sleep(0.2)")
    assert "training step" in finding.message


def test_a_short_timeout_holds_late_in_a_fit(monkeypatch):
    monkeypatch.setattr("utilcallbacks.monitor.watcher.CLOSELY_FOR_S", 0)
    monkeypatch.setattr("utilcallbacks.monitor.watcher._LATER_CHECKS_S", 60)
    net = Net(0, lambda module, loss: module.global_step == 150 and time.sleep(2))
    report = fit(net, 160, monitor=GPUMonitor(stall_timeout=0.6, sample_interval=10))
    assert "150" in find(report, "stalled").message


def test_a_hang_in_the_loader(caplog):
    calls = iter(range(99))
    batches = loader(10, 1, lambda _: next(calls) == 6 and hang_until_told(caplog))
    assert "waits for a batch" in find(stalls(Net(0), batches), "stalled").message


def test_a_hang_on_the_very_first_batch(caplog):
    calls = iter(range(99))
    batches = loader(5, 1, lambda _: next(calls) == 0 and hang_until_told(caplog))
    assert "waits for a batch" in find(stalls(Net(0), batches), "stalled").message


def test_summing_a_validation_up_is_no_stall():
    net = Net(0)
    net.on_validation_epoch_end = lambda: time.sleep(1.5)
    assert not stalls(net, 10, 3)


def test_a_slow_first_step_is_no_stall():
    assert not stalls(Net(0, lambda module, loss: module.global_step or time.sleep(1.5)))


def test_a_long_validation_is_no_stall():
    assert not stalls(Net(0), 10, loader(15, 0.1))


@pytest.mark.parametrize("closely_s", [10, 0], ids=["early", "late"])
def test_a_slow_checkpoint_is_no_stall(tmp_path, monkeypatch, closely_s):
    monkeypatch.setattr("utilcallbacks.monitor.watcher.CLOSELY_FOR_S", closely_s)
    net, saver = Net(0), pl.callbacks.ModelCheckpoint(tmp_path)
    net.on_save_checkpoint = lambda checkpoint: time.sleep(1.5)
    assert not stalls(net, callbacks=[saver], enable_checkpointing=True)
