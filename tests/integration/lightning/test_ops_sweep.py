"""Results, gradients, version counters and errors are the same under the tracer, bit for bit."""

import json
import subprocess
import sys

import pytest

from tests.integration.kit import ROOT

pytestmark = pytest.mark.harmless


def sweep(*options):
    command = [sys.executable, "-m", "tests.integration.lightning.sweep", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout)
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["changed"] == []
    return result["counts"]


def test_a_sample_of_torchs_test_cases():
    counts = sweep("--sample", "--on-device")
    for database, least in {"op_db": 100, "module_db": 15, "optim_db": 3}.items():
        assert counts[f"{database} cases"] - counts[f"{database} errors"] > least


@pytest.mark.slow
@pytest.mark.timeout(4 * 3600)
def test_all_of_torchs_test_cases():
    """On the CPU: the simulated device crashes on some, also with no tracer."""
    counts = sweep()
    assert counts["op_db entries"] > 600
    assert counts["module_db entries"] > 80
    assert counts["optim_db entries"] > 10
