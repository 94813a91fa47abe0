"""The Lightning callback in a real Ray Train job of two workers: `tox -e ray`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import utilcallbacks
from tests.integration.kit import ROOT, whole
from tests.marks import needs

# The job gets a network of its own, and none of its processes can outlive it.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
]

pytestmark = [
    needs("ray", "2.61", "has not been checked to stay on loopback"),
    pytest.mark.skipif(
        not (shutil.which("unshare") and shutil.which("ip")), reason="needs Linux's unshare and ip"
    ),
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    script = shutil.copy(Path(__file__).with_name("job.py"), tmp_path_factory.mktemp("script"))
    # A socket's path has to be short. Ray also writes to the home folder.
    with tempfile.TemporaryDirectory(prefix="ray") as temporary:
        path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        done = subprocess.run(
            [*ISOLATED, sys.executable, script, temporary],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": path, "HOME": temporary, "TMPDIR": temporary},
            capture_output=True,
            text=True,
            timeout=200,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        # The driver shows these, but folds lines that two workers repeat into one.
        logs = [log.read_text() for log in Path(temporary).glob("session_latest/logs/worker-*")]
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    return SimpleNamespace(folder=folder, output=done.stdout + done.stderr, logs=logs, ranks=ranks)


def test_one_worker_writes_the_log_and_the_driver_shows_it(job):
    (log,) = (log for log in job.logs if "utilcallbacks: " in log)
    for line in ("rank 0 of 2: training", "epoch 0 | 2 ranks", "epoch 1 | 2 ranks"):
        assert log.count(f"utilcallbacks: {line}") == 1
        assert job.output.count(f"utilcallbacks: {line}") == 1
    assert log.count("utilcallbacks: verdict: 2 ranks ran on the CPU") == 1


def test_load_merges_the_records_from_the_drivers_folder(job):
    assert not any(
        rank["on_main_thread"] or job.folder == Path(rank["folder"]) for rank in job.ranks
    )
    assert len(list(job.folder.glob("records/*.jsonl"))) == 2
    report = whole(utilcallbacks.load(job.folder / "records"))
    assert [(row.rank, row.outcome) for row in report.ranks] == [(0, "finished"), (1, "finished")]
    assert len(report.epochs) == 2 and report.run.waits.held["step"] > 0
    assert json.loads(json.dumps(report.to_dict())) == job.ranks[0]["report"]


def test_the_jobs_metrics_are_in_rays_result(job):
    reported = json.loads((job.folder / "metrics.json").read_text())
    metrics = utilcallbacks.load(job.folder / "records").epochs[-1].metrics
    assert reported["gpu/step_ms"] == pytest.approx(metrics["gpu/step_ms"])
