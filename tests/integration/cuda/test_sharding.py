"""The real DeepSpeed, and FSDP under Lightning and the Trainer, on two ranks if there are GPUs."""

import os
import sys
import textwrap

import pytest
import torch

from tests.integration.forks import run_together
from tests.integration.kit import ROOT, find, untimed_warnings, whole
from tests.integration.kit_job import Job, free_port, lines
from tests.marks import needs

MODULE = "tests.integration.cuda.sharding_scenes"
RANKS = 2 if torch.cuda.device_count() > 1 else 1
WEIGHTS = 2 * (64 * 64 + 64)
DEEPSPEED = needs("deepspeed", "0.16", "has not been tried")
OFFLOADED = (
    "zero_2_offloaded",
    "zero_3_offloaded",
    "lightning_zero_3_offloaded",
    "trainer_zero_3_offloaded",
)


@pytest.fixture(scope="module")
def deepspeed(tmp_path_factory):
    scenes = ("zero_1", "zero_2", "zero_3", "zero_3_with_a_fault", *OFFLOADED)
    return Job(tmp_path_factory.mktemp("deepspeed"), MODULE, scenes, RANKS)


@pytest.fixture(scope="module")
def fsdp(tmp_path_factory):
    scenes = ("lightning_fsdp", "lightning_fsdp_offloaded", "trainer_fsdp_offloaded")
    return Job(tmp_path_factory.mktemp("fsdp"), MODULE, scenes, RANKS)


def healthy(job, scene):
    """Rank 0's report, having checked what every such run has in common."""
    seen = job[scene][0]
    report = whole(seen.report)
    assert (report.verdict.ran_on, untimed_warnings(report)) == ("gpu", [])
    assert report.run.placement.weights == WEIGHTS
    assert {"gpu/step_ms", "gpu/mem_peak_mib"} <= set(report.epochs[0].metrics)
    assert len(lines(seen, "[cpu-op]")) == ("offloaded" in scene)
    return report


@DEEPSPEED
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_each_stage_of_zero_shards_one_thing_more(deepspeed, stage):
    held = healthy(deepspeed, f"zero_{stage}").run.placement.held
    assert held.optimizer_bytes == 3 * 4 * WEIGHTS / RANKS  # the master weights and two averages
    assert held.gradient_bytes == 2 * WEIGHTS / (RANKS if stage >= 2 else 1)
    assert held.weight_bytes == 2 * WEIGHTS / (RANKS if stage == 3 else 1)


@DEEPSPEED
@pytest.mark.parametrize("scene", OFFLOADED)
def test_deepspeeds_offloading_is_one_info_line(deepspeed, scene):
    report = healthy(deepspeed, scene)
    assert find(report, "cpu-op/offload").severity == "info"
    strays = {stray.kind: stray.bytes * RANKS for stray in report.run.placement.strays}
    weights = {"weight": 2 * WEIGHTS} if "zero_3" in scene else {}
    assert strays == {"optimizer-state": 3 * 4 * WEIGHTS} | weights


@DEEPSPEED
def test_a_cpu_op_beside_deepspeeds_offloading_is_found(deepspeed):
    report = whole(deepspeed["zero_3_with_a_fault"][0].report)
    assert untimed_warnings(report) == ["cpu-op/cpu-inputs"]
    assert find(report, "cpu-op/cpu-inputs").op == "cumsum"


@DEEPSPEED
def test_run_finds_the_model_whose_copies_deepspeed_trains(tmp_path):
    source = """
        import torch
        from tests.integration.cuda import sharding_scenes as scenes

        engine, _ = scenes.initialize(scenes.config(3, "optimizer"))
        larger = torch.nn.Linear(256, 256).cuda()
        for batch in torch.utils.data.DataLoader(torch.ones(32, scenes.WIDTH), batch_size=4):
            engine.backward(engine(batch)["loss"])
            engine.step()
    """
    (tmp_path / "loop.py").write_text(textwrap.dedent(source))
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 1}
    job |= {"RANK": 0, "LOCAL_RANK": 0, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = ["-m", "utilcallbacks", "run", sys.executable, "loop.py"]
    (done,) = run_together(tmp_path, [(command, job)])
    assert "with all 8,320 weights there" in " ".join(done.stderr.split()), done.stderr
    assert "verdict: ran on the GPU (" in done.stderr


def test_lightnings_fsdp_counts_the_ranks_shard(fsdp):
    assert healthy(fsdp, "lightning_fsdp").run.placement.gpu_bytes == 4 * WEIGHTS / RANKS


@pytest.mark.parametrize("scene", ["lightning_fsdp_offloaded", "trainer_fsdp_offloaded"])
def test_fsdps_offloading_is_one_info_line(fsdp, scene):
    report = healthy(fsdp, scene)
    assert find(report, "cpu-op/offload").severity == "info"
    assert report.run.placement.cpu_bytes == 4 * WEIGHTS / RANKS
