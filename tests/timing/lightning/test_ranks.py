"""Two ranks in real time."""

import pytest

from tests.integration.kit import find, whole
from tests.integration.kit_job import Job, lines

WAITING_LOOKS_LIKE = {"small-steps", "host-sync", "host-code", "input-bound", "epoch-start-stall"}


@pytest.mark.simulated
def test_a_straggler_is_named_with_its_cause(tmp_path):
    job = Job(tmp_path, "tests.integration.lightning.job_scenes", ["slow_input"])
    first, second = job["slow_input"]
    report = whole(first.report)
    straggler = find(report, "straggler")
    assert (straggler.ranks, straggler.cause) == ([1], "input-bound")
    assert 0.35 < straggler.cost < 0.85
    assert report.verdict.bottleneck == "straggler"
    assert len(lines(first, "WARNING [straggler]")) == 1
    assert not lines(first, "WARNING [input-bound]") + second.log
    assert report.ranks[0].util_pct > 70  # a GPU reads busy while it waits for the other
    blamed = {f.code for f in report.findings if f.severity == "warning" and 0 in f.ranks}
    assert not blamed & WAITING_LOOKS_LIKE
