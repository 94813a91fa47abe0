"""The verdict: where the run trained, what held it back most, and a summary."""

import pytest

from tests.unit.rules.builder import (
    ON_CPU,
    gpu,
    phase,
    record_of,
    report_of,
    run_of,
    traced,
    training,
    work,
)
from utilcallbacks.analysis.memory import MemorySplit
from utilcallbacks.outputs.text import finding_lines, verdict_lines
from utilcallbacks.records.events import End
from utilcallbacks.records.findings import Finding
from utilcallbacks.records.ops import Trace
from utilcallbacks.records.placement import Placement, Stray
from utilcallbacks.records.setup import Pipeline
from utilcallbacks.rules.diagnose.verdict import verdict

HEALTHY = record_of(traced(), training(idle_s=0.2))
ALL_THERE = "ran on the GPU (100% of weights there)."
HALF = Placement(2000, 2000, 1000, strays=(Stray("weight", "head", 2000, 2),))
SVD = traced(work("cpu-op/cpu-inputs", seconds=0.03), cpu_ops=1)


def fetches(seconds):
    return phase("input", seconds, waits=100)


@pytest.mark.parametrize(
    ("record", "ran_on", "bottleneck", "summary"),
    [
        (
            HEALTHY,
            "gpu",
            None,
            "ran on the GPU (100% of weights and 100% of ops there). "
            "The GPU was busy 98% after warm-up.",
        ),
        (
            record_of(
                Pipeline("train", "dataloader", workers=0),
                training(fetches(5), phase("checkpoint", 2, waits=4)),
            ),
            "gpu",
            "input-bound",
            f"{ALL_THERE} The GPU was busy 30% after warm-up. "
            "Held back most by input-bound/no-workers, at about 50% of the run.",
        ),
        (
            record_of(training(fetches(0.9))),
            "gpu",
            None,
            f"{ALL_THERE} The GPU was busy 91% after warm-up.",
        ),
        (
            record_of(SVD, training(idle_s=3)),
            "mixed",
            "cpu-op",
            "ran on the GPU, with some work on the CPU (100% of weights and 90% of ops there). "
            "The GPU was busy 70% after warm-up. "
            "Held back most by cpu-op/cpu-inputs, at about 30% of the run.",
        ),
        (
            record_of(placement=HALF),
            "mixed",
            None,
            "ran on the GPU, with some work on the CPU (50% of weights there). 1 warning.",
        ),
        (
            record_of(placement=ON_CPU),
            "cpu",
            None,
            "ran on the CPU: 0% of the weights were on a GPU.",
        ),
        (
            record_of(placement=None),
            "unknown",
            None,
            "the weights could not be read, so where it ran is not known.",
        ),
        (
            record_of(placement=None, adapter="command"),
            "unknown",
            None,
            "the program was watched from outside, "
            "so the placement of its weights and ops was not seen.",
        ),
    ],
)
def test_the_whole_verdict(record, ran_on, bottleneck, summary, tmp_path):
    verdict = report_of(tmp_path, record).verdict
    assert (verdict.ran_on, verdict.bottleneck, verdict.summary) == (ran_on, bottleneck, summary)


@pytest.mark.parametrize(
    "record",
    [
        record_of(traced(work("cpu-op/cpu-inputs", elements=8))),
        record_of(traced(work("cpu-op/offload"))),
        record_of(traced(work("host-transfer/download"))),
        record_of(SVD, ignore=("cpu-op",)),
    ],
    ids=["a small op", "offloading", "a copy", "ignored"],
)
def test_what_does_not_make_a_run_mixed(record, tmp_path):
    assert report_of(tmp_path, record).verdict.ran_on == "gpu"


@pytest.mark.parametrize(
    ("record", "ending"),
    [
        (record_of(), "Too short to judge its speed."),
        (record_of(training(measured_s=0)), ALL_THERE),
        (record_of(training(), End(10, "failed", "ValueError")), "Stopped by ValueError."),
        (record_of(training(), End(10, "interrupted")), "Interrupted."),
        (
            record_of(Trace("train", unseen="ops inside XLA"), training()),
            "Not seen: ops inside XLA.",
        ),
        (record_of(gpu(unanswered=True), training()), "its driver had not answered."),
    ],
)
def test_the_summary_says_what_is_not_known(record, ending, tmp_path):
    assert report_of(tmp_path, record).verdict.summary.endswith(ending)


@pytest.mark.parametrize(
    ("second", "ran_on", "phrases"),
    [
        (
            record_of(training(idle_s=1)),
            "gpu",
            ["2 ranks ran on the GPU", "were busy 94% after warm-up (lowest 90%, rank 1)."],
        ),
        (record_of(training(fetches(5))), "gpu", ["Held back most by input-bound on rank 1,"]),
        (record_of(SVD), "mixed", ["90% of ops"]),
        (record_of(placement=ON_CPU), "mixed", ["(0% of weights"]),
        (None, "gpu", ["1 of 2 ranks ran", "Missing: rank 1."]),
        (
            record_of(End(1, "failed", "OutOfMemoryError")),
            "gpu",
            ["Rank 1: stopped by OutOfMemoryError."],
        ),
        (record_of(ended=False), "gpu", ["Rank 1: not seen to finish."]),
    ],
)
def test_a_job_is_judged_by_all_its_ranks(second, ran_on, phrases, tmp_path):
    verdict = report_of(tmp_path, HEALTHY, second).verdict
    assert verdict.ran_on == ran_on
    assert [phrase for phrase in phrases if phrase not in verdict.summary] == []


def test_lost_time_is_the_bottleneck_though_its_fix_has_no_measured_gain():
    finding = Finding(code="input-bound", severity="warning", message="")
    found = verdict(run_of(traced(), training(fetches(6))), [finding])
    assert found.bottleneck == "input-bound"
    assert found.summary.endswith("Held back most by input-bound.")


@pytest.mark.parametrize(
    ("whole_s", "share"),
    [(10.5, "about 50% of the run."), (12, "about 50% of the run's steady time (10.0 s).")],
)
def test_a_cost_names_its_time_where_the_ledgers_share_differs(whole_s, share, tmp_path):
    record = record_of(training(fetches(5)), End(whole_s, "finished"))
    assert report_of(tmp_path, record).verdict.summary.endswith(share)


def test_a_late_fault_is_not_said_to_cost_a_share_of_the_run(tmp_path):
    record = record_of([training(steps=500)] * 300, [training(fetches(8))] * 12)
    text = " ".join(str(report_of(tmp_path, record)).split())
    assert text.count("about 80% of the time since steps slowed.") == 2
    assert "of the run" not in text


@pytest.mark.parametrize(("is_bound", "share"), [(True, "30% or more"), (False, "30%")])
def test_a_cost_that_is_a_lower_bound_is_marked(is_bound, share):
    finding = Finding(
        code="slow-path", severity="warning", message="", cost=0.3, cost_is_lower_bound=is_bound
    )
    found = verdict(run_of(training()), [finding])
    assert found.summary.endswith(f"at about {share} of the run.")
    assert f"Costs about {share} of the run." in finding_lines(finding)
    assert f"about {share}; about 1.4x" in verdict_lines(found, [finding], [], MemorySplit())
