"""Two real ranks, judged on real time, which needs a quiet machine.

test_job.py shows that the same collectives are timed, and the rules are tested on records.
"""

import pytest

from tests.integration.kit import find, warnings, whole
from tests.integration.kit_job import Job, lines
from tests.marks import needs

pytestmark = [pytest.mark.simulated, pytest.mark.slow]

SCENES = (
    "healthy",
    "slow_input",
    "slow_input_idle",
    "slow_gpu",
    "slow_host_code",
    "slow_exchange",
    "slow_hand_written",
    "uneven_inputs",
    "slows_late",
)
WAITING_LOOKS_LIKE = {"small-steps", "host-sync", "host-code", "input-bound", "epoch-start-stall"}
RUNS_AHEAD = needs("torch", "2.13", "may end the simulated job too soon for its speed to be judged")
AVERAGES = needs("torch", "2.13", "may not average with gloo")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), "tests.integration.lightning.job_scenes", SCENES)


def test_a_healthy_job_has_no_warning(job):
    assert warnings(whole(job["healthy"][0].report)) == []


@pytest.mark.parametrize(
    ("scene", "slow", "cause", "waiting_reads"),
    [
        ("slow_input", 1, "input-bound", "busy"),
        ("slow_input_idle", 1, "input-bound", "idle"),
        pytest.param("slow_gpu", 0, "gpu-work", "busy", marks=RUNS_AHEAD),
        pytest.param("slow_host_code", 1, "host-code", "busy", marks=AVERAGES),
        ("slow_hand_written", 1, "gpu-work", "busy"),
    ],
)
def test_the_straggler_is_named_with_its_cause(job, scene, slow, cause, waiting_reads):
    first, second = job[scene]
    report = whole(first.report)
    straggler = find(report, "straggler")
    assert (straggler.ranks, straggler.cause) == ([slow], cause)
    assert 0.35 < straggler.cost < 0.85
    assert report.verdict.bottleneck == "straggler"
    assert len(lines(first, "WARNING [straggler]")) == 1
    assert not lines(first, f"WARNING [{cause}]") + second.log
    util = report.ranks[1 - slow].util_pct
    assert util > 70 if waiting_reads == "busy" else util < 50
    blamed = {f.code for f in report.findings if f.severity == "warning" and 1 - slow in f.ranks}
    assert not blamed & WAITING_LOOKS_LIKE


@AVERAGES
def test_a_straggler_has_the_line_of_its_cause(job):
    assert find(job["slow_host_code"][0].report, "straggler").source == "time.sleep(0.06)"


@RUNS_AHEAD
def test_waiting_that_every_rank_has_is_communication(job):
    report = whole(job["slow_exchange"][0].report)
    assert warnings(report)[0] == report.verdict.bottleneck == "communication-bound"
    assert find(report, "communication-bound").ranks == [0, 1]


def test_the_rank_with_more_batches_is_the_straggler(job):
    report = whole(job["uneven_inputs"][0].report)
    assert not [f for f in report.findings if f.code == "straggler" and f.ranks == [0]]
    assert find(report, "straggler/uneven-inputs").ranks == [1]


def test_a_rank_that_slows_late_is_judged_on_the_time_since(job):
    straggler = find(whole(job["slows_late"][0].report), "straggler")
    assert (straggler.ranks, straggler.severity) == ([1], "warning")
    assert "since steps became slower" in straggler.message


def test_a_straggler_under_fsdp(tmp_path):
    first, _ = Job(tmp_path, "tests.integration.lightning.fsdp_scenes", ["straggler"])["straggler"]
    assert find(whole(first.report), "straggler/gpu-work").ranks == [1]
