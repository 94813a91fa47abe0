"""The watchdog knows the parts of Lightning's loop. Its own logic is in tests/virtual/."""

import time

import lightning.pytorch as pl
import pytest

from tests.integration.kit import find
from tests.integration.kit_lightning import Net, fit, loader
from tests.integration.kit_time import in_virtual_time
from utilcallbacks.lightning import GPUMonitor

pytestmark = in_virtual_time


def watched(*args, **options):
    return fit(*args, monitor=GPUMonitor(stall_timeout=0.6), **options)


def has_stalled(report):
    return "stalled" in [finding.code for finding in report.findings]


def test_a_hang_in_a_step_is_named_while_it_lasts(caplog):
    def hang(module, loss):
        if module.global_step == 6:
            time.sleep(1)
            assert "[stalled]" in caplog.text

    finding = find(watched(Net(0, hang)), "stalled")
    assert (finding.file, finding.source) == (__file__, "time.sleep(1)")
    assert "training step" in finding.message


@pytest.mark.parametrize("batch", [0, 6])
def test_a_hang_in_the_loader(batch):
    calls = iter(range(99))
    batches = loader(10, 1, lambda seconds: next(calls) == batch and time.sleep(seconds))
    assert "waits for a batch" in find(watched(Net(0), batches), "stalled").message


def test_summing_a_validation_up_is_no_stall():
    net = Net(0)
    net.on_validation_epoch_end = lambda: time.sleep(1.5)
    assert not has_stalled(watched(net, 10, 3))


def test_a_long_validation_is_no_stall():
    assert not has_stalled(watched(Net(0), 10, loader(15, 0.1)))


def test_a_slow_checkpoint_is_no_stall(tmp_path):
    net = Net(0)
    net.on_save_checkpoint = lambda checkpoint: time.sleep(1.5)
    saver = pl.callbacks.ModelCheckpoint(tmp_path)
    assert not has_stalled(watched(net, callbacks=[saver], enable_checkpointing=True))
