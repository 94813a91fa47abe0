"""A loop under Accelerate or Fabric: the monitor sees through their wrappers, and harms nothing."""

import sys

import pytest
import torch
from torch.utils.data import DataLoader

from tests.integration.kit import find, untimed_warnings, whole
from tests.integration.kit_job import Job, lines
from tests.integration.lightning import prepared_kit
from tests.integration.lightning.loop_kit import counts
from tests.integration.lightning.prepared_kit import (
    Loop,
    Net,
    Rows,
    SvdOnCpu,
    each_library,
    fresh_accelerate,  # noqa: F401
    has_accelerate,
)

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

on_cuda = pytest.mark.gpu  # the simulated GPU's autocast casts nothing
each_way = pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="plain"),
        pytest.param({"accumulate": 3}, id="accumulating"),
        pytest.param({"precision": "bf16"}, id="bf16", marks=on_cuda),
        pytest.param({"precision": "fp16"}, id="fp16", marks=on_cuda),
    ],
)


def batches(steps=12, **options):
    return DataLoader(Rows(4 * steps), batch_size=4, **options)


def described(report):
    pipeline = report.run.pipelines["train"]
    return pipeline.workers, pipeline.pinned, pipeline.batch_size, pipeline.site.function


@each_library
@each_way
def test_a_healthy_loop_is_silent(library, options):
    report = Loop(library, batches(), **options).train(2)
    assert counts(report) == (2, 24, 0) and untimed_warnings(report) == []
    metrics = report.epochs[-1].metrics
    assert metrics["gpu/weights_on_gpu_pct"] == metrics["gpu/ops_on_gpu_pct"] == 100
    assert report.memory.optimizer_mib == report.memory.weights_mib > 0


@each_library
@each_way
def test_a_cpu_op_has_the_users_line_and_layer(library, options):
    found = find(Loop(library, batches(), Net(SvdOnCpu()), **options).train(), "cpu-op")
    assert (found.file, found.layer) == (prepared_kit.__file__, "head")
    assert "svdvals" in found.source


@each_library
def test_the_loader_is_described_through_its_wrapper(library):
    loop = Loop(library, batches(3, num_workers=1, pin_memory=True))
    assert described(loop.train()) == (1, True, 4, "__getitem__")


@has_accelerate
@pytest.mark.parametrize("dispatches", [False, True], ids=["shard", "dispatcher"])
def test_the_loader_is_described_after_skipping_batches(dispatches):
    loop = Loop("accelerate", batches(), dispatch_batches=dispatches)
    loop.batches = loop.runner.skip_first_batches(loop.batches, 5)
    report = loop.train()
    assert described(report) == (0, False, 4, "__getitem__") and counts(report) == (1, 7, 0)


@each_library
def test_the_weights_are_the_same_and_nothing_stays_patched(library):
    def weights_after(watched):
        torch.manual_seed(0)
        loop = Loop(library, batches(shuffle=True), accumulate=2)
        if watched:
            loop.train()
        else:
            for index, batch in enumerate(loop.batches):
                loop.step(index, batch)
        return [weight.tolist() for weight in loop.model.parameters()]

    unwatched = weights_after(False)
    name = {"accelerate": "accelerate.data_loader", "fabric": "lightning.fabric.wrappers"}[library]
    before = dict(vars(sys.modules[name]))
    assert weights_after(True) == unwatched
    assert vars(sys.modules[name]) == before


SCENES = {"sharded": 4, "split": 2, "dispatched": 4, "sharded_stream": 4, "fabric": 4}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(
        tmp_path_factory.mktemp("job"), "tests.integration.lightning.prepared_scenes", SCENES
    )


@has_accelerate
@pytest.mark.parametrize(("scene", "batch_size"), SCENES.items())
def test_two_ranks_give_one_log(job, scene, batch_size):
    first, second = job[scene]
    report = whole(first.report)
    assert len(lines(first, "verdict: 2 ranks")) == len(first.rows) == 1
    assert second.log == second.rows == []
    found = find(report, "cpu-op")
    assert (found.ranks, found.layer) == ([0, 1], "head")
    for seen in (first, second):
        pipeline = seen.report.run.pipelines["train"]
        assert (pipeline.workers, pipeline.batch_size) == (0, batch_size)
        assert pipeline.site.function == ("__iter__" if "stream" in scene else "__getitem__")
