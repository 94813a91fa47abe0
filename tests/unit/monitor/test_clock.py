"""The GPU's wait in a phase, over more steps than a scenario has time for."""

import random

import pytest

from utilcallbacks.collectors.phases import PhaseTimer
from utilcallbacks.engines.base import DeviceStream
from utilcallbacks.runtime.guard import Guard
from utilcallbacks.runtime.sites import Sources

STEPS = 4000


class Timeline(DeviceStream):
    """The host's time, and a device that has work until `free`."""

    now = free = 0.0
    marks = 0

    def mark(self):
        self.marks += 1
        return [max(self.free, self.now)]

    def is_empty(self):
        return self.free <= self.now

    def between(self, first, last):
        return last[0] - first[0] if last[0] <= self.now else None


def run(monkeypatch, stay_s, gpu_s, sync_every=STEPS):
    """The true and the reported share of time waited, and the marks made in a step."""
    time, chance, true_s = Timeline(), random.Random(0), 0
    monkeypatch.setattr("utilcallbacks.runtime.clock.now", lambda: time.now)
    timer = PhaseTimer(Sources(), Guard())
    timer.queue = time
    for step in range(1, STEPS + 1):
        timer.rebase(timer.phase("input"))
        dry_at, time.now = max(time.free, time.now), time.now + stay_s(step, chance)
        true_s += max(time.now - dry_at, 0)
        timer.rebase(timer.phase("step"))
        time.free, time.now = max(time.free, time.now) + gpu_s(chance), time.now + 0.001
        time.now = time.now if step % sync_every else max(time.now, time.free)
    return true_s / time.now, timer.phase("input").wait_s / time.now, time.marks / STEPS


@pytest.mark.parametrize(
    ("stay_s", "gpu_s", "sync_every"),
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
def test_the_wait_is_right_however_few_stays_are_marked(monkeypatch, stay_s, gpu_s, sync_every):
    true, reported, _ = run(monkeypatch, stay_s, gpu_s, sync_every)
    assert reported == pytest.approx(true, abs=0.03)


@pytest.mark.parametrize("stay_s", [lambda *_: 0.02, lambda step, _: 1e-5 if step % 400 else 0.003])
def test_a_steady_wait_and_a_hiccup_need_few_marks(monkeypatch, stay_s):
    assert run(monkeypatch, stay_s, lambda _: 0.001)[2] < 0.3
