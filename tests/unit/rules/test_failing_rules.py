"""A rule that raises costs its own findings, and no others."""

import dataclasses
import logging

import pytest
from msgspec.structs import replace

from benchmarks.ranks.synthetic import run_of_rank_0
from tests.unit.distributed.test_rules import rank, warning
from tests.unit.reports.records import SVD, start
from tests.unit.rules.builder import phase, run_of, window
from utilcallbacks import load
from utilcallbacks.distributed.single_process import SingleProcess
from utilcallbacks.distributed.summary import summarize
from utilcallbacks.monitor.loggers import LoggerQueue
from utilcallbacks.monitor.options import parse
from utilcallbacks.monitor.recorder import Recorder
from utilcallbacks.monitor.reporter import LiveReporter
from utilcallbacks.outputs.console import Console
from utilcallbacks.outputs.run_log import Logged
from utilcallbacks.records.events import Degraded, End, OutOfMemory, Stall
from utilcallbacks.records.gpus import Gpu, Gpus, GpuUse
from utilcallbacks.records.ops import HostWork, Trace
from utilcallbacks.records.placement import Device, Placement, Stray
from utilcallbacks.records.setup import Compile, Pipeline
from utilcallbacks.records.timing import StackTime
from utilcallbacks.records.units import GIB
from utilcallbacks.rules.core.registry import rules
from utilcallbacks.rules.diagnose import attribution
from utilcallbacks.rules.diagnose.job import job_findings
from utilcallbacks.rules.diagnose.verdict import verdict
from utilcallbacks.runtime.guard import Guard
from utilcallbacks.runtime.sites import Sources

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
# What each check finds in `FAULTS`, by its code and its function. The others find nothing there.
FINDS = {
    "cpu-op.check": "cpu-op/cpu-inputs",
    "host-code.check_step": "host-code",
    "input-bound.check_fetch": "input-bound/no-workers",
    "recompiling.check": "recompiling/torch-compile",
    "loop-overhead.check_hooks": "loop-overhead/checkpoint",
    "loop-overhead.check_garbage_collection": "loop-overhead/garbage-collection",
    "throttled.check": "throttled",
    "gpu-shared.check": "gpu-shared",
    "out-of-memory.check": "out-of-memory",
    "stalled.check": "stalled",
}
EXPECTED = set(FINDS.values())
CHECKS = [
    f"{code}.{check.find.__name__}"
    for code, rule in rules().items()
    if not rule.reports_failure
    for check in rule.checks
]
PASSES = {
    one.apply.__name__: name
    for name in ("AFTER_TIME", "AFTER_REMAINDER", "AFTER_STRETCH", "LAST")
    for one in getattr(attribution, name)
}
# The steps of `diagnose` that are neither, and what is lost with each.
STEPS = {
    "diagnose.op_groups": "cpu-op/cpu-inputs",
    "diagnose.OpCosts.of": None,
    "diagnose._add_late_faults": None,
}


def raises(*_):
    raise RuntimeError("injected")


@pytest.fixture
def fail(monkeypatch):
    """Makes a pass, a check ("code.function") or something else in `rules` raise."""

    def with_broken(checks, function):
        return tuple(c._replace(find=raises) if c.find.__name__ == function else c for c in checks)

    def fail(target):
        code, _, function = target.partition(".")
        if target in PASSES:
            passes = [
                one._replace(apply=raises) if one.apply.__name__ == target else one
                for one in getattr(attribution, PASSES[target])
            ]
            monkeypatch.setattr(attribution, PASSES[target], passes)
        elif (rule := rules().get(code)) and function.startswith("check"):
            broken = dataclasses.replace(
                rule,
                checks=with_broken(rule.checks, function),
                job_checks=with_broken(rule.job_checks, function),
            )
            monkeypatch.setitem(rules(), code, broken)
        else:
            monkeypatch.setattr(f"utilcallbacks.rules.{target}", raises)

    return fail


def reporter_of(*entries, folder=None, ignore=()):
    guard = Guard()
    recorder = Recorder(start(ignore=ignore), guard)
    reporter = LiveReporter(
        recorder=recorder,
        sources=Sources(),
        console=Console(),
        logged=Logged(),
        loggers=LoggerQueue(enabled=True),
        options=parse({"ignore": ignore}),
        job=SingleProcess(),
        guard=guard,
    )
    guard.on_failure = reporter.log_failure
    if folder:
        recorder.open(folder)
    for entry in entries:
        reporter.record(entry)
    return reporter


def names(report):
    return [f"{f.code}/{f.cause}" if f.cause else f.code for f in report.findings]


def test_the_faults_are_found_when_no_rule_fails():
    assert sorted(names(reporter_of(*FAULTS, END).close())) == sorted(EXPECTED)


@pytest.mark.parametrize("late", [False, True], ids=["from the start", "late"])
@pytest.mark.parametrize("rule", [*CHECKS, *PASSES, *STEPS])
def test_each_rule_in_turn(rule, late, fail, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    reporter = reporter_of(*FAULTS, folder=tmp_path)
    if late:
        reporter.run_rules()
    fail(rule)
    reporter.run_rules()
    reporter.record(END)
    report = reporter.close()
    assert sorted(names(report)) == sorted(
        EXPECTED - {(FINDS | STEPS).get(rule)} | {"monitor-degraded"}
    )
    assert report.verdict.ran_on == "mixed"
    assert "did not hold" not in caplog.text
    assert load(tmp_path) == report


def test_ops_are_still_found_when_time_cannot_be_shared_out(fail):
    fail("core.context.IdleTimeModel")
    assert "cpu-op/cpu-inputs" in names(reporter_of(*FAULTS).preview())


@pytest.mark.parametrize(
    "rule",
    [
        "cpu-op.check",
        "cpu-tensor.check",
        "diagnose.op_groups",
        "diagnose._speed_candidates",
        "diagnose.ranked",
    ],
)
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
    reporter = reporter_of(ON_GPU, evidence, ignore=ignore)
    assert reporter.preview().verdict.ran_on == ran_on
    fail(rule)
    assert reporter.preview().verdict.ran_on == ran_on


@pytest.mark.parametrize("rule", ["straggler.find_lag", "communication-bound.check"])
def test_a_jobs_rule_leaves_the_ranks_findings(rule, fail):
    fail(rule)
    guard = Guard()
    job = [rank(0, 0.05), rank(1, 0.05, warning("cpu-op"))]
    assert [(f.code, f.ranks) for f in job_findings(run_of_rank_0(2), job, guard.run)] == [
        ("cpu-op", [1])
    ]
    assert len(guard.off) == 1


def test_a_job_stays_mixed_when_another_ranks_finding_is_lost(fail):
    unmerged = [rank(0, 0.05), rank(1, 0.05, warning("cpu-op"))]
    assert verdict(run_of_rank_0(2), [], unmerged).ran_on == "mixed"
    fail("cpu-op.check")
    other = reporter_of(*FAULTS)
    job = [rank(0, 0.05), replace(summarize(other.run, other.own_findings()), rank=1)]
    assert verdict(run_of_rank_0(2), [], job).ran_on == "mixed"


@pytest.mark.parametrize(
    "part",
    [
        "the rules",
        "the rules about ops and time",
        "the rule about ops and tensors on the CPU",
        "the costs of ops on the CPU",
        "the shares of time",
    ],
)
def test_the_parts_that_stored_records_name_keep_their_meaning(part):
    evidence = (ON_GPU, Trace("train", 9, 1, (CPU_OP,), static=True))
    assert verdict(run_of(*evidence, Degraded(part, "Error")), []).ran_on == "mixed"
    assert verdict(run_of(*evidence, Degraded("the watchdog", "Error")), []).ran_on == "gpu"
