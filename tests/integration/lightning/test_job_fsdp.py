"""Sharded weights: torch's FSDP on the simulated GPU, and Lightning's on physical cards."""

import pytest
import torch

from tests.integration.kit import find, run_script, untimed_warnings, whole
from tests.integration.kit_job import Job, lines
from tests.marks import not_on_simcuda

SCENES = ("sharded", "offloaded", "flat", "flat_offloaded")
WEIGHT_BYTES = 4 * 2 * (16 * 16 + 16)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), "tests.integration.lightning.fsdp_scenes", SCENES)


@pytest.mark.simulated
@pytest.mark.parametrize("scene", ["sharded", "flat"])
def test_each_rank_counts_its_shard(job, scene):
    first, second = job[scene]
    assert first.report.run.placement.gpu_bytes == WEIGHT_BYTES / 2
    assert first.report.epochs[0].metrics["gpu/weights_on_gpu_pct"] == 100
    assert first.report.verdict.ran_on == "gpu"
    assert untimed_warnings(whole(first.report)) == second.log == []


@pytest.mark.simulated
@pytest.mark.parametrize("scene", ["offloaded", "flat_offloaded"])
def test_offloaded_weights_are_one_info_line(job, scene):
    first, second = job[scene]
    offload = find(whole(first.report), "cpu-op/offload")
    assert (offload.severity, offload.ranks) == ("info", [0, 1])
    assert len(lines(first, "[cpu-op]")) == 1
    assert first.report.verdict.ran_on == "gpu"
    assert untimed_warnings(first.report) == second.log == []


@pytest.mark.simulated
@pytest.mark.parametrize("scene", ["sharded", "flat"])
def test_its_collectives_are_timed(job, scene):
    for seen in job[scene]:
        assert whole(seen.report).run.waits.held["step"] > 0


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
@pytest.mark.parametrize(
    "strategy", ['"ddp"', '"ddp_spawn"', "FSDPStrategy()", "FSDPStrategy(cpu_offload=True)"]
)
@not_on_simcuda("has no NCCL")
def test_a_straggler_under_nccl(tmp_path, strategy):
    source = f"""
        import lightning.pytorch as pl
        from lightning.pytorch.strategies import FSDPStrategy
        from tests.integration.kit import find, whole
        from tests.integration.kit_lightning import QUIET, Net, loader
        from utilcallbacks.lightning import GPUMonitor

        class Uneven(Net):
            def train_dataloader(self):
                return loader(60, 0.06 * self.global_rank)

        if __name__ == "__main__":
            monitor = GPUMonitor()
            trainer = pl.Trainer(
                accelerator="cuda", devices=2, strategy={strategy}, max_epochs=1,
                use_distributed_sampler=False, callbacks=[monitor], **QUIET,
            )
            trainer.fit(Uneven())
            if trainer.is_global_zero:
                report = whole(monitor.report)
                assert find(report, "straggler/input-bound").ranks == [1]
                assert report.verdict.ran_on == "gpu"
                assert not [f for f in report.findings if f.code == "stray-context"]
    """
    done = run_script(tmp_path, source, timeout=280)
    assert done.returncode == 0, done.stderr
