"""Loops under Accelerate and Fabric in real time."""

import pytest
from torch.utils.data import DataLoader

from tests.integration.kit import whole
from tests.integration.kit_job import Job
from tests.integration.kit_time import blamed, needs_two_cores, silent
from tests.integration.lightning.prepared_kit import (
    Loop,
    Rows,
    each_library,
    fresh_accelerate,  # noqa: F401
    has_accelerate,
)

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


@needs_two_cores
@each_library
def test_a_slow_loader(library):
    loop = Loop(library, DataLoader(Rows(160, 0.01), batch_size=4), gpu_s=0.005)
    found = blamed(loop.train(), "input-bound/no-workers")
    assert found.cost > 0.4 and found.source == "time.sleep(self.seconds)"


@has_accelerate
def test_accelerates_wait_for_a_busy_gpu_is_no_input():
    report = Loop("accelerate", DataLoader(Rows(120), batch_size=4), gpu_s=0.08).train()
    silent(report)
    assert report.epochs[-1].metrics["gpu/input_wait_pct"] < 20


@has_accelerate
@pytest.mark.simulated
def test_the_rank_that_waits_for_dispatched_batches_has_no_slow_loader(tmp_path):
    job = Job(tmp_path, "tests.integration.lightning.prepared_scenes", ["dispatched_slowly"])
    first, second = (whole(seen.report) for seen in job["dispatched_slowly"])
    straggler = blamed(first, "straggler/input-bound")
    assert straggler.ranks == [0] and straggler.source == "time.sleep(self.seconds)"
    assert second.epochs[-1].metrics["gpu/input_wait_pct"] < 20
