"""Jobs over gloo on the CPU, started by Lightning's `ddp_spawn` and by torchrun."""

import json

import pytest

import utilcallbacks
from tests.integration.forks import run_forked, run_together
from tests.integration.kit import find, run_script
from tests.integration.kit_job import free_port

pytestmark = pytest.mark.simulated  # they use no GPU

SCRIPT = """
import json
import lightning.pytorch as pl, torch
from utilcallbacks.lightning import GPUMonitor

class Net(pl.LightningModule):
    def __init__(self, fails=False):
        super().__init__()
        self.layer, self.fails = torch.nn.Linear(4, 1), fails

    def training_step(self, batch, index):
        if self.fails and self.global_rank == 1 and index == 5:
            raise ValueError("planted")
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

def fit(monitor, net, **options):
    pl.Trainer(
        accelerator="cpu", max_epochs=2, callbacks=[monitor], logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False, **options
    ).fit(net, torch.utils.data.DataLoader(torch.ones(24, 4)))

if __name__ == "__main__":
    monitor = GPUMonitor(output_dir="records")
"""
LOOP = """
import torch, torch.distributed as dist
from utilcallbacks.torch import GPUMonitor

dist.init_process_group("gloo")
net = torch.nn.Linear(4, 1)
with GPUMonitor(net, output_dir="records") as monitor:
    for _ in range(2):
        for batch in monitor.epoch(torch.ones(8, 2, 4)):
            net(batch).sum().backward()
            dist.all_reduce(net.weight.grad)
dist.barrier()
dist.destroy_process_group()
"""


def test_ddp_spawn_fills_the_report_in_the_parent(tmp_path):
    source = """
    fit(monitor, Net(), devices=2, strategy="ddp_spawn")
    print(json.dumps(monitor.report.to_dict()))
    assert monitor.report.run.start.rank == 0 and monitor.report.path.exists()
    import atexit
    atexit._run_exitfuncs()  # as an interpreter does at its end, and a forked process does not
    """
    (temporary := tmp_path / "tmp").mkdir()
    done = run_forked(tmp_path, SCRIPT + source, TMPDIR=temporary)
    assert done.returncode == 0, done.stderr
    report = utilcallbacks.load(tmp_path / "records")
    assert json.loads(done.stdout) == json.loads(json.dumps(report.to_dict()))
    assert [row.outcome for row in report.ranks] == ["finished", "finished"]
    assert report.run.waits.held["step"] > 0
    assert (len(report.epochs), report.verdict.ran_on) == (2, "cpu")
    assert done.stderr.count("utilcallbacks: verdict: 2 ranks ran on the CPU") == 1
    assert not list(temporary.glob("utilcallbacks*"))


def test_the_parent_has_the_report_of_a_forked_fit_that_failed(tmp_path):
    source = """
    fit(monitor, Net(), devices=2, strategy="ddp_fork")
    assert monitor.report.outcome == "finished"
    try:
        fit(monitor, Net(fails=True), devices=2, strategy="ddp_fork")
    except Exception:
        print(monitor.report.outcome, monitor.report.verdict.summary)
    """
    done = run_forked(tmp_path, SCRIPT + source)
    assert done.stdout.startswith("failed"), done.stderr
    assert "Rank 1: stopped by ValueError." in done.stdout


def test_two_torchrun_nodes_give_one_verdict(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(LOOP)
    command = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc-per-node=1",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    launches = [([*command, f"--node-rank={node}", script], {}) for node in range(2)]
    nodes = run_together(tmp_path, launches)
    first, second = (node.stderr for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], first + second
    assert "utilcallbacks:" not in second
    assert first.count("| 2 ranks | on the CPU") == 2
    assert first.count("verdict:") == 1
    report = utilcallbacks.load(tmp_path / "records")
    assert [row.outcome for row in report.ranks] == ["finished", "finished"]
    assert report.run.waits.held["step"] > 0


@pytest.mark.slow
def test_four_ranks_that_met_through_a_file(tmp_path):
    source = """
        import time, torch, torch.distributed as dist
        from utilcallbacks.torch import GPUMonitor

        def train(rank):
            dist.init_process_group("gloo", f"file://{__file__}.store", rank=rank, world_size=4)
            net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            with GPUMonitor(net, output_dir="records") as monitor:
                for _ in range(2):
                    for batch in monitor.epoch(torch.ones(10, 2, 4)):
                        time.sleep(0.12 if rank == 3 else 0.02)
                        net(batch).sum().backward()
            dist.barrier()
            dist.destroy_process_group()

        torch.multiprocessing.start_processes(train, nprocs=4, start_method="fork")
    """
    done = run_script(tmp_path, source, timeout=60, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("| 4 ranks |") == 2, done.stderr
    assert done.stderr.count("3 ranks wait") == done.stderr.count("verdict:") == 1
    assert find(utilcallbacks.load(tmp_path / "records"), "straggler").ranks == [3]
