"""What a background thread publishes is folded once, whenever the training thread looks."""

from types import SimpleNamespace

import pytest

from tests.unit.monitor.test_gpu_waits import Timeline, timer_on
from utilcallbacks.collectors.memory import MemoryCollector
from utilcallbacks.collectors.stack_places import Place
from utilcallbacks.collectors.stacks import StackCollector
from utilcallbacks.records.placement import Allocator


@pytest.fixture
def time(monkeypatch):
    time = Timeline()
    monkeypatch.setattr("utilcallbacks.runtime.clock.now", lambda: time.now)
    return time


@pytest.mark.parametrize("samples_a_window", [1, 3, 8, 20])
def test_each_stack_sample_counts_once_in_its_own_window(time, samples_a_window):
    reader = SimpleNamespace(snapshot=list, place=lambda stack: Place("code", (), None))
    stacks = StackCollector(timer_on(time), reader)
    stacks.set_paused(False)
    for _ in range(10):
        for _ in range(samples_a_window):
            time.now += 1
            stacks.sampler.due_at = 0
            stacks.sampler.sample(stop=None)
        assert [place.seconds for place in stacks.take().times] == [samples_a_window]


@pytest.mark.parametrize(("skipped_since", "blamed"), [(False, "code"), (True, "launch")])
def test_the_stack_that_the_gpu_sampler_saw_first_is_used_once(time, skipped_since, blamed):
    """Code holds the GIL for 3 s. By the watcher's turn, training has gone on to launching."""
    stack = ["framework"]
    reader = SimpleNamespace(snapshot=stack.copy, place=lambda stack: Place(stack[0], (), None))
    stacks = StackCollector(timer_on(time), reader)
    stacks.set_paused(False)

    def sample():
        stacks.sampler.sample(stop=None)
        return [place.activity for place in stacks.take().times]

    time.now += 1
    assert sample() == ["framework"]
    stack[0] = "code"
    time.now += 3
    stacks.sampler.look_if_overdue()
    stack[0] = "launch"
    time.now += 0.001
    if skipped_since:
        stacks.sampler.skip()
    assert sample() == [blamed]
    time.now += 1
    assert sample() == ["launch"]


def test_a_peak_that_only_the_watcher_saw_is_the_windows(time):
    in_use = iter([10, 70, 20, 30])
    memory = MemoryCollector(lambda: Allocator(in_use_bytes=next(in_use), peak_bytes=99))
    memory.read()
    memory.publish()
    assert [memory.take().peak_bytes, memory.take().peak_bytes] == [70, 30]


def test_a_reading_that_was_overtaken_is_not_taken_for_a_reset_of_the_peak(time):
    def watchers_slow_reading():
        readings.append(lambda: Allocator(in_use_bytes=10, peak_bytes=90))
        time.now += 1
        assert memory.take().peak_bytes == 90
        return Allocator(in_use_bytes=10, peak_bytes=50)

    readings = [watchers_slow_reading, lambda: Allocator(in_use_bytes=10, peak_bytes=50)]
    memory = MemoryCollector(lambda: readings.pop()())
    memory.read()
    memory.publish()
    readings.append(lambda: Allocator(in_use_bytes=10, peak_bytes=90))
    assert memory.take().peak_bytes == 10
