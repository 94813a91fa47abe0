"""Results, gradients, version counters and errors are the same under the tracer, bit for bit."""

import json

import pytest

from tests.integration.forks import run_together

pytestmark = pytest.mark.harmless

LONGEST_S = 4 * 3600


def sweep(folder, *options):
    arguments = ["-m", "tests.integration.lightning.sweep", *options]
    (done,) = run_together(folder, [(arguments, {})], timeout=LONGEST_S)
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout)
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["changed"] == []
    return result["counts"]


def test_a_sample_of_torchs_test_cases(tmp_path):
    counts = sweep(tmp_path, "--sample", "--on-device")
    for database, least in {"op_db": 100, "module_db": 15, "optim_db": 3}.items():
        assert counts[f"{database} cases"] - counts[f"{database} errors"] > least


@pytest.mark.slow
@pytest.mark.timeout(LONGEST_S)
def test_all_of_torchs_test_cases(tmp_path):
    """On the CPU: the simulated device crashes on some, also with no tracer."""
    counts = sweep(tmp_path)
    assert counts["op_db entries"] > 600
    assert counts["module_db entries"] > 80
    assert counts["optim_db entries"] > 10
