"""The virtual clock itself."""

import threading
import time

import pytest

from tests.virtual.fake_torch import Loader
from utilcallbacks.runtime.flag import Flag


def ticking(clock, period, ticks, stop):
    def run():
        while not stop.wait(period):
            ticks.append((period, clock.elapsed))

    thread = threading.Thread(target=run, name="utilcallbacks-test")
    thread.start()
    return thread


def test_threads_wake_in_order_while_the_test_sleeps(virtual_clock):
    ticks = []
    stop = Flag()
    threads = [ticking(virtual_clock, period, ticks, stop) for period in (2, 3)]
    time.sleep(5)
    stop.set()
    for thread in threads:
        thread.join()
    assert ticks == [(2, 2), (3, 3), (2, 4)]
    assert virtual_clock.elapsed == 5


def test_a_call_that_holds_the_gil_makes_them_late(virtual_clock):
    ticks = []
    stop = Flag()
    thread = ticking(virtual_clock, 2, ticks, stop)
    time.sleep(1)
    virtual_clock.hold_gil(4)
    stop.set()
    thread.join()
    assert ticks == [(2, 5)]


def test_a_wait_that_nothing_can_end_fails(virtual_clock):
    with pytest.raises(AssertionError, match="every thread waits"):
        Flag().wait()


def test_the_monitors_utilization_is_the_timelines(torch):
    report = torch.fit(lambda: torch.launch(0.01), Loader(100, 0.04))
    assert torch.gpu.busy_s == pytest.approx(0.99)  # the last kernel has only just been queued
    assert report.epochs[0].metrics["gpu/util_pct"] == pytest.approx(25, abs=0.5)
    assert report.epochs[0].metrics["gpu/step_ms"] == pytest.approx(40)
