"""A process that is stopped and continued, as by Ctrl-Z."""

import ctypes
import os
import subprocess

from tests.integration.kit import warnings
from tests.integration.kit_lightning import Net, fit, paced
from utilcallbacks.lightning import GPUMonitor


def fit_with(interruption):
    def after(net, loss):
        paced(net, loss)
        if net.global_step == 12:
            interruption()

    return fit(Net(0.05, after), 45, monitor=GPUMonitor(stall_timeout=1))


def test_a_suspension_is_neither_slow_steps_nor_a_stall():
    def suspend():
        subprocess.run(f"kill -STOP {os.getpid()}; sleep 2; kill -CONT {os.getpid()}", shell=True)

    report = fit_with(suspend)
    metrics = report.epochs[0].metrics
    assert warnings(report) == []
    assert metrics["gpu/step_ms"] < 70  # it would be 95
    assert metrics["gpu/util_pct"] > 70  # it would be 50
    assert "suspended for about 2." in report.verdict.summary
    assert report.time.steady_s < 3


def test_a_call_that_sleeps_with_the_gil_held_is_no_suspension():
    report = fit_with(lambda: ctypes.PyDLL(None).sleep(2))
    assert "suspended" not in report.verdict.summary
    assert report.epochs[0].metrics["gpu/step_ms"] > 80
