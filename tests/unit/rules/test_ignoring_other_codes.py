"""An ignore comment leaves the findings of other codes, and an unknown code is pointed out."""

import pytest

from tests.unit.rules.builder import LOOP, line, phase, run_of, sample, traced, training, work
from utilcallbacks.analysis.ignoring import unknown_code_notes
from utilcallbacks.records.base import Site
from utilcallbacks.rules import codes
from utilcallbacks.rules.diagnose import diagnose


def host_code(site):
    return run_of(traced(), training(sample("code", 8, site)))


def host_code_in_a_helper(site):
    return run_of(traced(), training(sample("code", 8, line(30, "score"), site)))


def host_code_between_epochs(site):
    pause = phase("loop", 4, waits=4)
    return run_of(training(pause, sample("code", 4, site, phase="loop")), **LOOP)


def saving_between_epochs(site):
    pause = phase("loop", 4, waits=4)
    return run_of(training(pause, sample("saving", 4, site, phase="loop")), **LOOP)


def synchronize(site):
    return run_of(training(sample("explicit-sync", 5, site, calls_synchronize=True), idle_s=3))


def small_steps(site):
    return run_of(traced(), training(sample("launch", 8, site)))


@pytest.mark.parametrize("other", ["throttled", "cpu-op", "hots-code"])
@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (host_code, "host-code"),
        (host_code_in_a_helper, "host-code"),
        (host_code_between_epochs, "host-code"),
        (saving_between_epochs, "loop-overhead"),
        (synchronize, "host-sync"),
        (small_steps, "small-steps"),
    ],
)
def test_a_comment_for_another_code_changes_nothing(fault, code, other):
    findings = diagnose(fault(line(7)))
    assert [finding.code for finding in findings] == [code]
    assert diagnose(fault(line(7, ignore=other))) == findings
    assert diagnose(fault(line(7, ignore=code))) == []


def test_ignoring_a_download_leaves_the_host_code_on_its_line():
    site = line(7, ignore="host-transfer")
    run = run_of(
        traced(work("host-transfer/download", site=site)), training(sample("code", 8, site))
    )
    assert [(finding.code, finding.cost) for finding in diagnose(run)] == [("host-code", 0.8)]


def test_an_ignored_synchronize_does_not_come_back_as_host_code():
    site = line(7, ignore="host-sync")
    assert (
        diagnose(run_of(traced(), training(sample("code", 8, site, calls_synchronize=True)))) == []
    )


def test_an_unknown_code_is_pointed_out_with_the_nearest_valid_one():
    comment = Site("/src/train.py", 12, ignored=("cpu-op", "hots-code"))
    assert unknown_code_notes([comment], codes()) == [
        "train.py:12: the ignore comment has the unknown code 'hots-code', which drops nothing. "
        "Did you mean 'host-code'?"
    ]


@pytest.mark.parametrize("ignored", [("*",), ("cpu-op", ""), codes()])
def test_valid_comments_are_not_pointed_out(ignored):
    assert unknown_code_notes([Site("/src/train.py", 12, ignored=ignored)], codes()) == []
