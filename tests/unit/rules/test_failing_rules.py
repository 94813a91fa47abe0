"""A rule that raises costs its own findings, and no others."""

import logging

import pytest
from msgspec.structs import replace

from benchmarks.ranks.synthetic import run_of_rank_0
from tests.integration.kit import name
from tests.unit.distributed.test_rules import rank, warning
from tests.unit.reports.records import SVD, start
from tests.unit.rules.test_time import phase, window
from utilcallbacks import load
from utilcallbacks.distributed.merge import job_findings
from utilcallbacks.distributed.single_process import SingleProcess
from utilcallbacks.distributed.summary import summarize
from utilcallbacks.monitor.options import Options
from utilcallbacks.monitor.recorder import Recorder
from utilcallbacks.records.events import End, OutOfMemory, Stall
from utilcallbacks.records.gpus import Gpu, Gpus, GpuUse
from utilcallbacks.records.ops import HostWork, Trace
from utilcallbacks.records.placement import Device, Placement, Stray
from utilcallbacks.records.setup import Compile, Pipeline
from utilcallbacks.records.timing import StackTime
from utilcallbacks.records.units import GIB
from utilcallbacks.rules.verdict import verdict
from utilcallbacks.runtime.guard import Guard

ON_GPU = Placement(4000, 0, 1000, devices=("cuda:0",))
CPU_OP = HostWork("cpu-op", "cpu-inputs", "linalg_svd", SVD, from_gpu=True)
HOST_CODE = replace(SVD, line=90, function="score", text="f1_score(truth, guess)")
FAULTS = (
    Gpus((Gpu(Device("cuda:0"), 0, "A100", 40 * GIB, listed=True),)),
    ON_GPU,
    Pipeline("train", "dataloader", 100, 64, workers=0),
    Trace("train", 97, 3, (CPU_OP,), static=True),
    window(
        10,
        phase("step", 40),
        phase("input", 20, 100),
        phase("checkpoint", 20, 10, name="Saver"),
        phase("garbage-collection", 20, 10, name="gc.collect"),
        stacks=(
            StackTime("step", "code", (HOST_CODE,), "sklearn", 20, 20, 100),
            StackTime("step", "launch", (), "torch", 20, 0, 100),
        ),
        compiles=(Compile("torch-compile", 30, 30),),
        cards=(GpuUse("cuda:0", 100, 10, throttled_s=90, strangers=1, strangers_busy_s=50),),
    ),
    Stall(60, 100, "step"),
)
END = End(100, "failed", "OutOfMemoryError", OutOfMemory())
# Where each rule is looked up, and what it finds in `FAULTS`.
RULES = {
    "host.op_findings": "cpu-op/cpu-inputs",
    "host_code.pieces": "host-code",
    "input._input_bound": "input-bound/no-workers",
    "steps.recompiling": "recompiling/torch-compile",
    "loop.hook_findings": "loop-overhead/checkpoint",
    "card._throttled": "throttled",
    "loop._collections": "loop-overhead/garbage-collection",
    "card._shared": "gpu-shared",
    "memory._out_of_memory": "out-of-memory",
    "diagnose.stall_findings": "stalled",
    **dict.fromkeys(
        (
            "host._untraced_syncs",
            "prices.Prices.of",
            "steps.slow_settings",
            "steps.arithmetic",
            "steps.per_sample_loop",
            "steps.small_steps",
            "input._transfer",
            "input._epoch_start",
            "loop._empty_cache",
            "loop._validation",
            "loop._no_async_dispatch",
            "speed.between_findings",
            "speed.logged_reads",
            "speed._is_symptom",
            "speed._beside",
            "speed._behind_a_sync",
            "speed._behind_the_loader",
            "speed._with_new_faults",
            "speed._silenced",
            "memory.memory_growth",
            "memory._spill",
            "memory._second_framework",
            "memory._fragmentation",
            "memory._preallocated",
            "unused._gpus_unused",
            "unused._stray",
            "diagnose.without_waiting",
            "diagnose.reading_findings",
        )
    ),
}
EXPECTED = set(filter(None, RULES.values()))


@pytest.fixture
def fail(monkeypatch):
    def raises(*_):
        raise RuntimeError("injected")

    return lambda rule: monkeypatch.setattr(f"utilcallbacks.rules.{rule}", raises)


def journal_of(*entries, folder=None, ignore=()):
    journal = Recorder(start(ignore=ignore), Options(folder, ignore), Guard(), SingleProcess())
    for entry in entries:
        journal.add(entry)
    return journal


def names(report):
    return [name(finding) for finding in report.findings]


def test_the_faults_are_found_when_no_rule_fails():
    assert sorted(names(journal_of(*FAULTS, END).close())) == sorted(EXPECTED)


@pytest.mark.parametrize("late", [False, True], ids=["from the start", "late"])
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_in_turn(rule, late, fail, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    journal = journal_of(*FAULTS, folder=tmp_path)
    if late:
        journal.review()
    fail(rule)
    journal.review()
    journal.add(END)
    report = journal.close()
    assert sorted(names(report)) == sorted(EXPECTED - {RULES[rule]} | {"monitor-degraded"})
    assert report.verdict.ran_on == "mixed"
    assert "did not hold" not in caplog.text
    if rule != "memory._out_of_memory":  # it first runs once the record has ended
        assert load(tmp_path) == report


def test_ops_are_still_found_when_time_cannot_be_shared_out(fail):
    fail("speed.IdleTimeModel")
    assert "cpu-op/cpu-inputs" in names(journal_of(*FAULTS).report())


@pytest.mark.parametrize("rule", ["host.op_findings", "diagnose.speed_findings", "diagnose.ranked"])
@pytest.mark.parametrize(
    ("evidence", "ignore", "ran_on"),
    [
        (Trace("train", 9, 1, (CPU_OP,), static=True), (), "mixed"),
        (replace(ON_GPU, strays=(Stray("weight", "head", 40, 1),)), (), "mixed"),
        (Trace("train", 9, 1, (CPU_OP,), static=True), ("cpu-op",), "gpu"),
        (
            Trace("train", 9, 1, (replace(CPU_OP, site=replace(SVD, ignored=("*",))),), True),
            (),
            "gpu",
        ),
        (replace(ON_GPU, strays=(Stray("weight", "head", 40, 1, True),)), (), "gpu"),
        (Trace("train", 9), (), "gpu"),
    ],
)
def test_the_verdict_stays_as_it_was(rule, evidence, ignore, ran_on, fail):
    journal = journal_of(ON_GPU, evidence, ignore=ignore)
    assert journal.report().verdict.ran_on == ran_on
    fail(rule)
    assert journal.report().verdict.ran_on == ran_on


@pytest.mark.parametrize("rule", ["straggler", "communication"])
def test_a_jobs_rule_leaves_the_ranks_findings(rule, fail):
    fail(f"job.merge.{rule}")
    guard, job = Guard(), [rank(0, 0.05), rank(1, 0.05, warning("cpu-op"))]
    assert [(f.code, f.ranks) for f in job_findings(run_of_rank_0(2), job, guard.run)] == [
        ("cpu-op", [1])
    ]
    assert len(guard.off) == 1


def test_a_job_stays_mixed_when_another_ranks_finding_is_lost(fail):
    unmerged = [rank(0, 0.05), rank(1, 0.05, warning("cpu-op"))]
    assert verdict(run_of_rank_0(2), [], unmerged).ran_on == "mixed"
    fail("host.op_findings")
    other = journal_of(*FAULTS)
    job = [rank(0, 0.05), replace(summarize(other.run, other.own_findings()), rank=1)]
    assert verdict(run_of_rank_0(2), [], job).ran_on == "mixed"
