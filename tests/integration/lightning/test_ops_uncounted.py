"""What the share of ops leaves out, and why none was counted."""

import pytest
import torch
from torch import nn

from tests.integration.kit import whole
from tests.integration.kit_lightning import fit as fit_with
from tests.integration.lightning.ops_kit import BATCH, WIDTH, Head, Net, fit, is_traced, loader
from tools.device import DEVICE
from utilcallbacks import lightning
from utilcallbacks.torch import GPUMonitor


def opaque(graph, inputs):
    """A backend whose kernels are no torch ops."""
    return lambda h: (h,)


def packs(self, h):
    lengths = torch.ones(BATCH, dtype=torch.long)
    packed = nn.utils.rnn.pack_padded_sequence(h[None], lengths, enforce_sorted=False)
    return packed.data


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (lambda: None, None),
        (lambda: torch.compile(Head(lambda _, h: h.sin()), backend="aot_eager"), None),
        (lambda: torch.compile(Head(lambda _, h: h.sin()), backend=opaque), "compiled code"),
        (lambda: Head(packs), "exempt CPU ops"),
    ],
    ids=["adam", "compiled-to-ops", "compiled-to-kernels", "packed"],
)
def test_what_was_not_counted(head, expected, caplog):
    torch.compiler.reset()
    report = fit(Net(head()), steps=4)
    assert report.epochs[0].metrics["gpu/ops_on_gpu_pct"] == 100
    assert report.ops_not_counted == expected
    log = " ".join(caplog.text.split())
    if expected:
        assert f"ops 100% ({expected} not counted)" in log
        assert f"; {expected} not counted" in report.verdict.summary
    else:
        assert "ops 100%" in log
        assert "not counted" not in log


def test_a_fit_of_two_steps_ended_before_one_was_traced():
    assert "the fit ended before a step was traced" in fit(Net(), steps=2).verdict.summary


def test_a_traced_step_that_raises():
    monitor = lightning.GPUMonitor()
    with pytest.raises(ZeroDivisionError):
        fit_with(Net(Head(lambda _, h: h * (1 // (not is_traced())))), loader(5), monitor=monitor)
    assert "the step that was traced did not finish" in whole(monitor.report).verdict.summary


def test_steps_that_only_accumulate():
    monitor = lightning.GPUMonitor()
    net = Net()
    net.on_train_batch_start = lambda batch, index: -1 if index == 5 else None
    fit_with(net, loader(20), monitor=monitor, accumulate_grad_batches=10)
    assert "only a step that runs the optimizer" in monitor.report.verdict.summary


def test_steps_that_run_no_op():
    with GPUMonitor(nn.Linear(WIDTH, 1).to(DEVICE)) as monitor:
        for _ in monitor.epoch(range(5)):
            pass
    assert "ran none that can be counted" in whole(monitor.report).verdict.summary
