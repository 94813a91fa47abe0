"""A Trainer's job of two ranks."""

import pytest

import utilcallbacks
from tests.integration.kit import whole
from tests.integration.kit_job import Job, lines

pytestmark = pytest.mark.simulated  # it uses no GPU


def test_two_ranks_have_one_log_and_the_same_rows(tmp_path):
    job = Job(tmp_path, "tests.integration.transformers.job_scenes", ["accumulating"])
    leader, other = job["accumulating"]
    whole(leader.report)
    assert len(lines(leader, "epoch 0 | 2 ranks")) == len(lines(leader, "verdict")) == 1
    assert other.log == []
    assert not [one for one in leader.report.run.placement.layers if one.layer.startswith("module")]
    rates = [[row["gpu/tokens_per_s"] for row in rank.rows] for rank in (leader, other)]
    assert rates[0] == rates[1]
    assert len(rates[0]) == 30
    assert utilcallbacks.load(leader.folder).run.start.world_size == 2
