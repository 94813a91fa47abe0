"""Routine steps cost less, and change no figure."""

import math
import random

import pytest

from tests.unit.monitor.test_clock import Timeline
from utilcallbacks.collectors.phases import PhaseTimer
from utilcallbacks.collectors.steps import Steps
from utilcallbacks.records.setup import Compile
from utilcallbacks.runtime.guard import Guard
from utilcallbacks.runtime.sites import Sources

EPOCHS, STEPS, COMPILES_AT = 3, 700, 1234


def run(monkeypatch, step_s, routine_steps):
    """All that was measured, and the share of the steps that were routine."""
    time, chance, guard = Timeline(), random.Random(0), Guard()
    monkeypatch.setattr("utilcallbacks.runtime.clock.now", lambda: time.now)
    timer = PhaseTimer(Sources(), guard)
    timer.queue = time
    steps = Steps(
        timer, guard, lambda *_: Compile("xla") if steps.done["train"] == COMPILES_AT else None
    )
    measured, routine = [], 0
    for _ in range(EPOCHS):
        steps.epoch_begin()
        for _ in range(STEPS):
            steps.begin("train")
            compiles = steps.done["train"] + 1 == COMPILES_AT
            time.now += step_s * chance.uniform(0.8, 1.2) + 0.03 * compiles
            if steps.end("train", None, False, 2):
                routine += 1
            else:
                steps.expect_routine(routine_steps, math.inf)
        steps.pause()
        measured.append((steps.take(), timer.take(), steps.progress_at))
    assert not guard.off
    return measured, routine / EPOCHS / STEPS


@pytest.mark.parametrize("step_s", [0.0002, 0.003, 0.02])
def test_routine_steps_give_the_same_figures(monkeypatch, step_s):
    measured, share = run(monkeypatch, step_s, math.inf)
    assert share > 0.85
    assert (measured, 0) == run(monkeypatch, step_s, 0)
    assert [counts.steps for counts, *_ in measured] == [2 * STEPS] * EPOCHS
    assert [len(counts.compiles) for counts, *_ in measured] == [0, 1, 0]


def test_a_step_that_is_due_is_not_routine(monkeypatch):
    assert 0.45 < run(monkeypatch, 0.003, 1)[1] <= 0.5
