"""Two ranks of DDP on the simulated GPU, as real processes. job_scenes.py has the fits."""

import json
import math
import shutil
import signal

import pytest

import utilcallbacks
from tests.integration.kit import CORE_METRICS, find, untimed_warnings, whole
from tests.integration.kit_job import Job, lines
from tests.marks import needs

pytestmark = pytest.mark.simulated

STAGE = "tests.integration.lightning.job_scenes"
SCENES = (
    "healthy",
    "several_buckets",
    "reads_the_loss",
    "own_collectives",
    "cpu_ops",
    "long_epoch",
    "callbacks_on_our_key",
    "validates_often_and_alone",
    "fails_on_one_rank",
    "fails_at_the_end",
    "only_rank_0",
    "only_rank_1",
    "hangs",
    "saves_for_long",
    "stray_context",
    "hand_written",
    "uneven_inputs",
    "harmless",
    "subclassed_work",
    "raises",
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), STAGE, SCENES)


def test_rank_0_speaks_for_a_healthy_job(job):
    first, second = job["healthy"]
    report = whole(first.report)
    assert untimed_warnings(report) == []
    assert second.log == []
    assert len(lines(first, "training on")) == len(lines(first, "verdict")) == 1
    assert len(lines(first, "| 2 ranks | GPU ")) == len(lines(first, "(lowest ")) - 1 == 3
    assert report.verdict.summary.startswith("2 ranks ran on the GPU")
    rows = json.loads(json.dumps(report.to_dict()))["ranks"]
    assert all(row["wait_pct"] is not None for row in rows)
    assert [(row["rank"], row["devices"], row["outcome"]) for row in rows] == [
        (0, "sim:0", "finished"),
        (1, "sim:1", "finished"),
    ]


def test_the_log_the_loggers_the_callbacks_and_the_report_agree(job):
    first, second = job["healthy"]
    assert first.shown == second.shown
    logged = [row for row in first.rows if "gpu/step_ms" in row]
    each = zip(first.report.epochs, logged, first.shown, lines(first, "epoch "), strict=True)
    for epoch, row, shown, line in each:
        known = {key: value for key, value in epoch.metrics.items() if value is not None}
        assert known == shown == {key: value for key, value in row.items() if key != "epoch"}
        assert known.keys() >= CORE_METRICS
        cards = known["gpu/0/util_pct"], known["gpu/1/util_pct"]
        assert known["gpu/util_pct"] == pytest.approx(sum(cards) / 2, abs=1e-3)
        assert f"GPU {known['gpu/util_pct']:.0f}% (lowest {min(cards):.0f}%" in line


@needs("torch", "2.13", "may not list a store's keys")
def test_nothing_is_left_in_the_store_or_in_torch(job):
    for scene in ("healthy", "callbacks_on_our_key", "stray_context"):
        ranks = job[scene]
        assert all(seen.restored and not seen.hooks and not seen.threads for seen in ranks)
        assert max(ranks[0].keys) <= 16
        assert ranks[0].keys_left == 3  # each rank's count of fits, and the job's


@pytest.mark.parametrize("scene", ["healthy", "cpu_ops", "hangs"])
def test_the_records_give_the_same_report(job, scene):
    seen = job[scene][0]
    assert len(list(seen.folder.glob("*.jsonl"))) == 2
    assert utilcallbacks.load(seen.folder).to_dict() == seen.report.to_dict()


@pytest.mark.parametrize("lost", [0, 1])
def test_a_missing_record_is_named(job, tmp_path, lost):
    kept = job["healthy"][1 - lost].report.path
    shutil.copy(kept, tmp_path)
    report = utilcallbacks.load(tmp_path)
    assert [row.rank for row in report.ranks if row.missing] == [lost]
    assert f"Missing: rank {lost}." in report.verdict.summary
    assert "straggler" not in [finding.code for finding in report.findings]


@pytest.mark.parametrize(
    "scene", ["healthy", "several_buckets", "reads_the_loss", "own_collectives", "hand_written"]
)
def test_each_rank_times_its_collectives_and_reports_to_rank_0(job, scene):
    for seen in job[scene]:
        assert whole(seen.report).run.waits.held["step"] > 0
    rows = job[scene][0].report.ranks
    assert [(row.rank, row.outcome) for row in rows] == [(0, "finished"), (1, "finished")]
    assert all(row.step_ms is not None for row in rows)


def test_a_loops_log_function_gets_the_jobs_metrics_on_rank_0_alone(job):
    first, second = job["hand_written"]
    (epoch,) = first.report.epochs
    assert first.rows == [{key: value for key, value in epoch.metrics.items() if value is not None}]
    assert first.report.run.leads
    assert second.rows == []


def test_a_finding_is_said_once_with_the_ranks_that_have_it(job):
    first, second = job["cpu_ops"]
    found = {f.op: f.ranks for f in whole(first.report).findings if f.code == "cpu-op"}
    assert found == {"linalg_inv_ex": [0, 1], "linalg_svd": [1]}
    assert len(lines(first, "WARNING [cpu-op]")) == 2
    assert lines(first, "on ranks 0-1: linalg_inv_ex") and lines(first, "on rank 1: linalg_svd")
    assert first.report.verdict.ran_on == "mixed"
    assert second.log == []


def test_interim_lines_cover_the_job(job):
    first, second = job["long_epoch"]
    assert any("| 2 ranks |" in line for line in lines(first, "epoch 0, step "))
    assert len(first.rows) == len(lines(first, "epoch 0"))
    assert second.log == []


def test_ranks_decide_alike_within_an_epoch_and_validate_as_a_job(job):
    first, second = job["validates_often_and_alone"]
    assert first.stopped == second.stopped
    assert first.stopped[0] == 15
    report = whole(first.report)
    assert (report.task, [rank.outcome for rank in report.ranks]) == ("validate", ["finished"] * 2)


def test_callbacks_that_watch_a_metric_of_ours_decide_alike(job):
    first, second = job["callbacks_on_our_key"]
    assert first.shown == second.shown
    assert len(first.report.epochs) == 3
    assert first.best == second.best != ""


@pytest.mark.parametrize("scene", ["fails_on_one_rank", "fails_at_the_end"])
def test_fail_on_ends_every_rank_after_the_same_step(job, scene):
    first, second = job.with_errors(scene)
    assert first.error == second.error == "FindingError"
    assert first.steps == second.steps < 2000
    assert find(first.report, "cpu-op").ranks == [1]


def test_a_rank_without_a_monitor_holds_the_job_up_once(job):
    first, _ = job["only_rank_0"]
    assert len(lines(first, "| 1 of 2 ranks |")) == 7
    assert first.waited_in_vain == [4]  # at the end of the first epoch
    assert "Missing: rank 1." in whole(first.report).verdict.summary


def test_another_rank_speaks_if_rank_0_has_no_monitor(job):
    first, second = job["only_rank_1"]
    assert first.log == []
    assert len(lines(second, "| 1 of 2 ranks |")) == 4
    assert len(lines(second, "WARNING [cpu-op]")) == len(lines(second, "verdict")) == 1
    assert second.waited_in_vain in ([], [6])  # at most at the end of the first epoch
    assert not any(math.isnan(value) for value in second.shown[-1].values())


def test_a_stall_names_the_rank_that_hangs_and_its_line(job):
    first, second = job["hangs"]
    stalled = find(whole(first.report), "stalled")
    assert (stalled.ranks, stalled.source) == ([1], "reported.wait()")
    assert untimed_warnings(first.report) == ["stalled"]
    assert len(lines(first, "WARNING [stalled]")) == 1
    assert first.log.index(lines(first, "[stalled]")[0]) < first.log.index(
        lines(first, "epoch 0")[0]
    )
    assert second.log == []


def test_waiting_for_a_rank_that_saves_is_no_stall(job):
    first, second = job["saves_for_long"]
    assert second.report.run.stalls
    assert untimed_warnings(whole(first.report)) == second.log == []


@needs("torch", "2.13", "may end the simulated job before the other GPU is checked")
def test_a_context_on_another_ranks_gpu(job):
    report = whole(job["stray_context"][0].report)
    assert untimed_warnings(report) == ["stray-context"]
    assert find(report, "stray-context").ranks == [1]
    assert "500.0 MiB on card 0" in find(report, "stray-context").message


def test_uneven_inputs_hold_the_job_up_once(job):
    first, _ = job["uneven_inputs"]
    assert len(whole(first.report).epochs) == 4
    assert len(first.waited_in_vain) == 1
    assert [row.outcome for row in first.report.ranks] == ["finished", "finished"]


def test_the_weights_are_the_same_without_the_monitor(job):
    for seen in job["harmless"]:
        assert whole(seen.report).run.waits.held["step"] > 0
        assert seen.results[0] == seen.results[1]
    assert job["subclassed_work"][0].calls == 1


def test_rank_0_tells_what_another_rank_died_of(job):
    first, second = job.with_errors("raises")
    assert (first.error, second.error) == ("RuntimeError", "OutOfMemoryError")
    assert find(whole(first.report), "out-of-memory").ranks == [1]
    assert len(lines(first, "WARNING [out-of-memory]")) == 1
    assert "Rank 1: stopped by OutOfMemoryError." in first.report.verdict.summary
    assert second.log == []
    assert job.codes == [0, 0]


@pytest.mark.parametrize("victim", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_a_killed_rank_leaves_the_other_to_end_promptly(tmp_path, victim):
    scene = f"rank_{victim}_is_killed"
    job = Job(tmp_path, STAGE, [scene])
    seen = job.with_errors(scene)[1 - victim]
    assert (job.codes[victim], job.codes[1 - victim]) == (-signal.SIGKILL, 0)
    assert seen.error and not seen.threads
    assert whole(seen.report).outcome == "failed"
    assert seen.waited_in_vain in ([], [13])  # at most once, in the last step
    merged = utilcallbacks.load(seen.folder)
    assert merged.ranks[victim].outcome == "unfinished"
    assert len(merged.epochs) == 2


@pytest.mark.slow
def test_the_scenes_that_take_long(tmp_path):
    job = Job(tmp_path, STAGE, ["rank_0_is_frozen", "harmless_compiled", "keras_on_torch"])
    for seen in job["harmless_compiled"]:
        assert whole(seen.report) and seen.results[0] == seen.results[1]
    first, second = job["keras_on_torch"]
    assert (len(lines(first, "| 2 ranks |")), second.log) == (2, [])
    assert first.history == second.history
    assert "There is no answer from rank 0" in lines(job["rank_0_is_frozen"][1], "[stalled]")[0]
