"""What holds back a loop under Accelerate or Fabric, in virtual time."""

import time

import pytest
from torch.utils.data import DataLoader

from tests.integration.kit import find, name
from tests.integration.kit_time import about, blamed, in_virtual_time, needs_two_cores, silent
from tests.integration.lightning.prepared_kit import (
    Loop,
    Rows,
    each_library,
    fresh_accelerate,  # noqa: F401
    has_accelerate,
)

pytestmark = [in_virtual_time, pytest.mark.usefixtures("fresh_accelerate")]

GPU_S = 0.03


def batches(steps, seconds=0.0, **options):
    """Each takes `seconds` to make."""
    return DataLoader(Rows(2 * steps, seconds / 2), batch_size=2, **options)


def host_work(_):
    time.sleep(0.012)


@each_library
def test_waiting_for_the_gpu_in_the_fetch_is_no_input(library):
    report = Loop(library, batches(60), gpu_s=GPU_S).train(2)
    silent(report)
    assert report.epochs[-1].metrics["gpu/input_wait_pct"] < 1


@needs_two_cores
@each_library
@pytest.mark.parametrize("steps", [8, 40], ids=["short epochs", "long epochs"])
def test_a_slow_loader(library, steps):
    report = Loop(library, batches(steps, 0.06), gpu_s=GPU_S).train(80 // steps)
    found = blamed(report, "input-bound/no-workers")
    # Accelerate's copy waits for the GPU before the next batch is made, so none of that is hidden.
    assert found.cost == about(2 / 3 if library == "accelerate" else 1 / 2)
    assert "a batch takes 60 ms" in found.message and "num_workers=" in found.advice
    assert found.source == "time.sleep(self.seconds)"
    assert "epoch-start-stall" not in [finding.code for finding in report.findings]


@has_accelerate
@pytest.mark.parametrize("pinned", [False, True])
def test_accelerates_blocking_copy_exposes_host_code(pinned):
    loop = Loop("accelerate", batches(100, pin_memory=pinned), gpu_s=GPU_S)
    step = loop.step
    loop.step = lambda index, batch: host_work(batch) or step(index, batch)
    report = loop.train()
    found = blamed(report, "host-sync")
    assert found.cost == about(12 / 42)
    assert "DataLoaderConfiguration(non_blocking=True)" in found.advice
    assert ("pin_memory=True" in found.advice) != pinned
    assert "input-bound/batch-transfer" not in map(name, report.findings)


@has_accelerate
def test_with_that_advice_the_host_code_is_hidden():
    loop = Loop("accelerate", batches(100, pin_memory=True), gpu_s=GPU_S, non_blocking=True)
    step = loop.step
    loop.step = lambda index, batch: host_work(batch) or step(index, batch)
    silent(loop.train())


def test_fabrics_log_reads_the_gpu_for_the_users_line():
    loop = Loop("fabric", batches(100), gpu_s=GPU_S)

    def log_and_work(loss):
        loop.runner.log("loss", loss)
        host_work(loss)

    report = loop.train(after_step=log_and_work)
    blamed(report, "host-sync/scalar-read")
    assert find(report, "host-sync").source == 'loop.runner.log("loss", loss)'
