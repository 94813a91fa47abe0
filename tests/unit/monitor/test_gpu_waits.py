"""The GPU's wait in a phase, over more steps than a scenario has time for."""

import random

import pytest

from utilcallbacks.collectors.gpu_waits import GpuWaitTimer
from utilcallbacks.collectors.phases import PhaseTimer
from utilcallbacks.engines.base import DeviceStream

STEPS = 4000


class Timeline(DeviceStream):
    """The host's time, and a device that has work until `free`."""

    now = free = 0.0
    events = 0

    def record_event(self):
        self.events += 1
        return [max(self.free, self.now)]

    def is_idle(self):
        return self.free <= self.now

    def elapsed_s(self, first, last):
        return last[0] - first[0] if last[0] <= self.now else None


def timer_on(stream):
    gpu_waits = GpuWaitTimer()
    gpu_waits.use_stream(stream)
    return PhaseTimer(gpu_waits)


def run(monkeypatch, visit_s, gpu_s, sync_every=STEPS):
    """The true and the reported share of time waited, and the events made in a step."""
    time, chance, true_s = Timeline(), random.Random(0), 0
    monkeypatch.setattr("utilcallbacks.runtime.clock.now", lambda: time.now)
    timer = timer_on(time)
    for step in range(1, STEPS + 1):
        timer.set_base(timer.phase("input"))
        dry_at, time.now = max(time.free, time.now), time.now + visit_s(step, chance)
        true_s += max(time.now - dry_at, 0)
        timer.set_base(timer.phase("step"))
        time.free, time.now = max(time.free, time.now) + gpu_s(chance), time.now + 0.001
        time.now = time.now if step % sync_every else max(time.now, time.free)
    return true_s / time.now, timer.phase("input").waits.seconds / time.now, time.events / STEPS


@pytest.mark.parametrize(
    ("visit_s", "gpu_s", "sync_every"),
    [
        (lambda *_: 0.015, lambda _: 0.03, 1),
        (lambda *_: 0.015, lambda _: 0.03, 2),
        (lambda *_: 0.025, lambda _: 0.03, 4),
        (lambda *_: 0.02, lambda chance: chance.choice((0.005, 0.025)), STEPS),
        (lambda _, chance: chance.expovariate(50), lambda _: 0.02, 50),
        (lambda step, _: 0.003 if step % 8 else 0.1, lambda _: 0.012, STEPS),
        (lambda step, _: 1e-5 if step % 50 else 0.02, lambda _: 0.0013, STEPS),
    ],
)
def test_the_wait_is_right_however_few_visits_are_timed(monkeypatch, visit_s, gpu_s, sync_every):
    true, reported, _ = run(monkeypatch, visit_s, gpu_s, sync_every)
    assert reported == pytest.approx(true, abs=0.03)


@pytest.mark.parametrize(
    "visit_s", [lambda *_: 0.02, lambda step, _: 1e-5 if step % 400 else 0.003]
)
def test_a_steady_wait_and_a_hiccup_need_few_events(monkeypatch, visit_s):
    assert run(monkeypatch, visit_s, lambda _: 0.001)[2] < 0.3
