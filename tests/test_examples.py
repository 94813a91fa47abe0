"""The examples, through their launcher. Where there is a GPU they run on it.

The demo is tested with the README, in test_manual.py.
"""

import os
import re
import subprocess
import sys

import pytest

from tests.integration.kit import ROOT


def launch(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, "examples/launch.py", *arguments],
        cwd=ROOT,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    assert "monitor-degraded" not in done.stdout
    return done.stdout


@pytest.mark.parametrize("script", ["digits_lightning", "digits_keras"])
def test_a_healthy_example_trains_on_a_gpu(script):
    log = launch(f"examples/{script}.py")
    assert "verdict: ran on the GPU (100% of weights and 100% of ops there)" in log
    assert float(re.search(r"accuracy: ([\d.]+)%", log)[1]) > 80


@pytest.mark.slow
def test_without_a_compiler_it_runs_on_the_cpu(tmp_path):
    log = launch("examples/digits_lightning.py", XDG_CACHE_HOME=str(tmp_path), PATH="")
    assert "and no simulated one" in log
    assert "verdict: ran on the CPU" in log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("cpu_op_keras", "cpu-op"),
        ("cpu_op_transformers", "cpu-op"),
        ("slow_run", "host-code"),
        ("two_ranks", "straggler"),
    ],
)
def test_a_planted_fault_is_named_and_is_silent_once_fixed(script, code):
    assert f"WARNING [{code}] {script}.py:" in launch(f"examples/{script}.py")
    assert "WARNING [" not in launch(f"examples/{script}.py", "--fixed")
