"""The pauses that tracing makes are not taken for the run's own idle time."""

from collections import deque
from types import SimpleNamespace

import pytest

from utilcallbacks.collectors.gpu import GpuAggregator
from utilcallbacks.collectors.step_times import Pause
from utilcallbacks.hardware.utilization import Utilization
from utilcallbacks.records.gpus import Gpu
from utilcallbacks.records.placement import Device

START, PERIOD = 1000.0, 0.2


def steady_share(pct, pause, pct_in_pause=0, steady_from=START):
    """Of two seconds at `pct`, as a driver reports them."""
    series = Utilization()
    for end in (START + PERIOD * number for number in range(1, 11)):
        paused = max(min(end, pause.end) - max(end - PERIOD, pause.start), 0) / PERIOD
        series.add_history([(end, pct * (1 - paused) + pct_in_pause * paused)])
    reader = SimpleNamespace(
        utilization=series,
        gpu=Gpu(Device("cuda:0")),
        latest=None,
        readings=deque(),
        is_held_up=False,
    )
    gpu = GpuAggregator(SimpleNamespace(readers=[reader], is_sparse=False), START)
    gpu.steady_from(steady_from)
    window = gpu.window(START + 2, [pause], None)
    return window.busy_s / window.measured_s


@pytest.mark.parametrize("pct", [30, 95])
@pytest.mark.parametrize(("first", "last"), [(0.65, 0.72), (0.75, 0.86), (0.5, 1.3)])
def test_a_traced_step_in_the_steady_time(pct, first, last):
    pause = Pause(START + first, START + last, traced=True)
    assert steady_share(pct, pause) == pytest.approx(pct / 100, abs=0.001)


def test_a_traced_step_that_ends_the_warm_up():
    pause = Pause(START + 0.42, START + 0.5, traced=True)
    assert steady_share(95, pause, steady_from=pause.end) == pytest.approx(0.95, abs=0.001)


def test_the_work_of_tuning_is_not_the_runs():
    pause = Pause(START + 0.6, START + 1.4)
    assert steady_share(30, pause, pct_in_pause=100) == pytest.approx(0.3, abs=0.001)
