"""Runs a local Ray Train job of two Lightning workers on the CPU: `python job.py RAY_FOLDER`.

Ray is kept from addressing any other host. By default it finds its address by a route to a public
DNS server, asks Google's metadata service about TPUs, and starts an API server that probes the
clouds' metadata addresses even with usage statistics and the dashboard off. torch's store still
listens on every interface and looks up the loopback address's name, so the test runs this script
in a network namespace that has only loopback.
"""

import json
import os
import sys
import threading
from pathlib import Path
from unittest import mock

# Ray reads these when it is imported, and its processes inherit them.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this selects loopback
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import lightning.pytorch as pl
import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.lightning import (
    RayDDPStrategy,
    RayLightningEnvironment,
    RayTrainReportCallback,
    prepare_trainer,
)
from ray.train.torch import TorchTrainer

from utilcallbacks.lightning import GPUMonitor


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(config):
    monitor = GPUMonitor(output_dir="records")
    trainer = pl.Trainer(
        accelerator="cpu",
        devices="auto",
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[monitor, RayTrainReportCallback()],
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    prepare_trainer(trainer).fit(Net(), torch.utils.data.DataLoader(torch.ones(24, 4)))
    seen = {
        "folder": os.getcwd(),
        "on_main_thread": threading.current_thread() is threading.main_thread(),
        "report": monitor.report.to_dict(),
    }
    Path(config["folder"], f"rank{trainer.global_rank}.json").write_text(json.dumps(seen))


def main(ray_folder):
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},
            object_store_memory=100 << 20,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=ray_folder,
        )
    try:
        result = TorchTrainer(
            train,
            train_loop_config={"folder": os.getcwd()},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=os.path.abspath("results")),
        ).fit()
        Path("metrics.json").write_text(json.dumps(result.metrics))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
