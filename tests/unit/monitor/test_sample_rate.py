"""Samples are as many as a share's error needs, and no more."""

import random
import statistics

import pytest

from utilcallbacks.collectors.stack_places import Place
from utilcallbacks.collectors.stack_rate import SampleRate
from utilcallbacks.records.base import Site

HOST_CODE = Place("code", (Site("model.py", 7),), None)


def sampled(seconds, share, seed=0, thorough=False):
    """The number of samples in a run with this share of host code, and the share that they give."""
    rate, chance = SampleRate(), random.Random(seed)
    count = total = found = 0
    while total < seconds:
        gap, faulty = rate.gap_s(steps=1000), chance.random() < share(total)
        launch = Place("launch", (Site("model.py", chance.randrange(100)),), "torch")
        rate.note(gap, "step", HOST_CODE if faulty else launch, True, thorough)
        count, total, found = count + 1, total + gap, found + gap * faulty
    return count, found / total


def test_a_healthy_run_is_sampled_least():
    healthy, faulty = (sampled(60, lambda _, share=share: share)[0] for share in (0, 0.4))
    assert healthy < 220
    assert 2 * healthy < faulty < 500


def test_launches_are_told_apart_when_the_rules_may_price_one():
    assert sampled(60, lambda _: 0, thorough=True)[0] > 2 * sampled(60, lambda _: 0)[0]


@pytest.mark.parametrize("seconds", [2, 12, 60])
@pytest.mark.parametrize("share", [0.05, 0.15, 0.5, 0.9])
def test_a_share_is_found_without_bias(seconds, share):
    found = [sampled(seconds, lambda _: share, seed)[1] for seed in range(200)]
    assert statistics.fmean(found) == pytest.approx(share, abs=0.012)
    assert statistics.stdev(found) < 0.06


@pytest.mark.parametrize("seconds", [3, 12, 30, 60])
def test_a_trifle_is_not_taken_for_a_tenth_of_the_run(seconds):
    assert sum(sampled(seconds, lambda _: 0.02, seed)[1] >= 0.1 for seed in range(300)) <= 1


def test_a_run_of_few_steps_is_sampled_closely_even_if_it_looks_healthy():
    assert SampleRate().gap_s(steps=50) == pytest.approx(SampleRate().gap_s(steps=1000) / 5)


def test_a_fault_that_begins_late_is_sampled_more():
    late = sampled(60, lambda at: 0.4 * (at > 20))[0]
    assert late > sampled(60, lambda _: 0)[0] + 30
