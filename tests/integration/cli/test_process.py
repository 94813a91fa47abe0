"""What only a whole process shows: its imports, a closed pipe, and a driver under `run`."""

import os
import subprocess
import sys

from tests.integration.cli.commands import CLI, cli, environment, simulated_driver
from tests.unit.reports.records import fit, save
from utilcallbacks import load


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    record = save(tmp_path / "run.jsonl", fit())
    read, write = os.pipe()
    os.close(read)
    done = cli("report", record, capture_output=False, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, "")


def test_no_framework_is_imported():
    done = cli("--help", start=[sys.executable, "-X", "importtime", *CLI[1:]])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "utilcallbacks.cli.run" in imported
    assert not imported & {"torch", "keras", "tensorflow", "jax", "lightning", "plotly"}


def test_run_reports_the_gpu_of_a_program_that_is_not_python(tmp_path):
    script = 'until grep -qs "busy_s" "$0"/*.jsonl; do sleep 0.05; done; exit 3'
    env = environment(**simulated_driver("nproc=1,gpu=60"))
    done = cli("run", "--output-dir", tmp_path, "--", "sh", "-c", script, tmp_path, env=env)
    gpu, unseen = done.stderr.splitlines()
    assert done.returncode == 3
    assert "GPU 0 (Simulated GPU) | busy 60%" in gpu
    assert "Placement was not seen" in unseen
    assert load(tmp_path).outcome == "failed"


def test_run_ends_though_the_driver_never_answers():
    env = environment(**simulated_driver("delay.nvmlInitWithFlags=600000000"))
    done = cli("run", "--", "echo", "ran", env=env)
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert "did not answer" in done.stderr
