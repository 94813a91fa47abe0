"""The verdict and the findings in TensorBoard, W&B and MLflow, through their real clients."""

import sys
from types import ModuleType

import pytest
import torch
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger

from tests.integration import trackers
from tests.integration.kit_lightning import Net, fit, trainer
from tools.small_fit import loader
from utilcallbacks.lightning import GPUMonitor


def on_cpu(net, loss):
    torch.fft.fft2(loss.detach().expand(64, 64).cpu()).abs().to(net.device)  # <b>*mine*</b>


def check(texts):
    assert "verdict: ran on the GPU, with some work on the CPU" in texts["utilcallbacks/verdict"]
    assert "WARNING [cpu-op] test_trackers.py:" in texts["utilcallbacks/findings"]


def test_tensorboard(tmp_path, monkeypatch):
    # TensorBoard's own switch for working without TensorFlow, which it would otherwise import.
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", ModuleType("notf"))
    fit(Net(0, on_cpu), logger=TensorBoardLogger(tmp_path))
    texts = {
        tag.removesuffix("/text_summary"): values[-1][1][0].decode()
        for tag, values in trackers.board_values(tmp_path).items()
        if tag.startswith("utilcallbacks")
    }
    check(texts)
    assert all(line.startswith("    ") for line in texts["utilcallbacks/findings"].split("\n"))


@trackers.needs_wandb
def test_wandb(tmp_path):
    with trackers.offline_wandb(tmp_path) as run:
        fit(Net(0, on_cpu), logger=WandbLogger(experiment=run))
        check(trackers.wandb_summary(run))
        assert run.step == 1  # the epoch's row, and no other


@trackers.needs_mlflow
def test_mlflow_also_after_an_error(tmp_path):
    def fails(net, loss):
        on_cpu(net, loss)
        assert net.global_step < 8

    with trackers.local_mlflow(tmp_path) as mlflow:
        logger = MLFlowLogger(tracking_uri=mlflow.get_tracking_uri())
        with pytest.raises(AssertionError):
            trainer([GPUMonitor()], logger=logger).fit(Net(0, fails), loader(10))
        stored = logger.experiment.get_run(logger.run_id).data
    check(stored.tags)
    assert stored.metrics["gpu/weights_on_gpu_pct"] == 100
