"""What each rule's policy says of a finding: when it is logged, how often, and what it fails."""

import pytest

from tests.unit.rules.builder import phase, run_of, traced, window
from utilcallbacks.records.findings import Finding
from utilcallbacks.rules.core.policy import fails, identity, is_settled, ranked


def finding(name, severity="warning", **fields):
    code, _, cause = name.partition("/")
    fields = {"message": "A message."} | fields
    return Finding(code=code, cause=cause or None, severity=severity, **fields)


def after(seconds, *entries, **fields):
    """A fit that has had this much steady time."""
    return run_of(*entries, window(0, phase("step", seconds), **fields), ended=False)


@pytest.mark.parametrize(
    ("found", "seconds"),
    [
        (finding("cpu-op/cpu-inputs"), 0),
        (finding("slow-path/eager"), 0),
        (finding("readings-limited/mig", "info"), 0),
        (finding("cpu-tensor/weight", file="train.py"), 0),
        (finding("cpu-tensor/weight"), 1.5),
        (finding("host-transfer/download"), 1.5),
        (finding("host-code", cost=0.2), 1.5),
        (finding("host-code", cost=0.19), 30),
        (finding("gpu-shared", cost=0.19), 30),
        (finding("slow-path/per-sample-loop", cost=0.19), 30),
        (finding("small-steps", cost=0.9), 10),
        (finding("gpus-unused"), 10),
        (finding("stray-context"), 10),
    ],
)
def test_the_steady_time_after_which_a_finding_is_settled(found, seconds):
    assert is_settled(found, after(seconds), traces_ops=True)
    if seconds:
        assert not is_settled(found, after(seconds - 0.1), traces_ops=True)


@pytest.mark.parametrize("name", ["cpu-op/offload", "host-code", "gpus-unused", "memory-pressure"])
def test_most_info_findings_wait_for_the_end(name):
    assert not is_settled(finding(name, "info", cost=0.5), after(100), traces_ops=True)


def test_a_layer_on_the_cpu_waits_only_for_a_trace_that_is_still_to_come():
    layer = finding("cpu-tensor/weight")
    assert is_settled(layer, after(0), traces_ops=False)
    assert is_settled(layer, after(0, traced()), traces_ops=True)


def test_slow_validation_is_settled_by_its_second_pass():
    slow = finding("loop-overhead/validation", cost=0.6)
    assert not is_settled(slow, after(100, validations=1), traces_ops=True)
    assert is_settled(slow, after(1, validations=2), traces_ops=True)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (finding("cpu-op", line=1), finding("cpu-op", line=2), False),
        (finding("cpu-op", ranks=[0]), finding("cpu-op", ranks=[1]), True),
        (finding("cpu-op"), finding("cpu-op", "info"), False),
        (finding("cpu-tensor", layer="head"), finding("cpu-tensor", layer="head", line=2), True),
        (finding("host-code", line=1), finding("host-code", line=2), True),
        (finding("input-bound/no-workers"), finding("input-bound/too-few-cores"), True),
        (finding("input-bound/no-workers"), finding("input-bound/batch-transfer"), False),
        (finding("loop-overhead", op="A.on_x"), finding("loop-overhead", op="A.on_y"), True),
        (finding("loop-overhead", op="A.on_x"), finding("loop-overhead", op="B.on_x"), False),
        (finding("straggler", ranks=[0]), finding("straggler", ranks=[1]), False),
        (finding("monitor-degraded"), finding("monitor-degraded", message="Another."), False),
    ],
)
def test_which_findings_are_logged_as_one(one, other, same):
    assert (identity(one) == identity(other)) is same


@pytest.mark.parametrize(
    ("found", "named", "expected"),
    [
        (finding("cpu-op"), "cpu-op", True),
        (finding("cpu-op"), "warning", True),
        (finding("cpu-op"), "cpu-tensor", False),
        (finding("cpu-op", "info"), "cpu-op", False),
        (finding("gpu-not-used/no-gpu", "info"), "gpu-not-used", True),
        (finding("gpu-not-used/no-gpu", "info"), "warning", False),
        (finding("straggler/input-bound"), "input-bound", True),
    ],
)
def test_what_fail_on_raises_for(found, named, expected):
    assert fails(found, {named}) is expected


def test_findings_are_ranked_by_severity_then_by_cost():
    order = [
        finding("out-of-memory"),
        finding("host-code", cost=0.5),
        finding("from-a-later-release", cost=0.2),
        finding("cpu-op"),
        finding("host-sync", "info", cost=0.9),
    ]
    assert ranked(reversed(order)) == order
