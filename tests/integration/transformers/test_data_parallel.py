"""One process with two GPUs, where the Trainer wraps the model in `DataParallel`."""

import time

import pytest
import torch
from transformers import TrainingArguments

from tests.integration.kit import untimed_warnings
from tests.integration.transformers.trainer_kit import Net, Tokens, train
from tools import simcuda

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards"),
    pytest.mark.filterwarnings("ignore:Was asked to gather"),
]


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    """The stand-in has no NCCL, so there the weights and gradients are copied."""

    def copied(tensors, devices, buffer_size=0):
        return [[tensor.to(device) for tensor in tensors] for device in devices]

    monkeypatch.delenv("ACCELERATE_TORCH_DEVICE")
    monkeypatch.setattr(TrainingArguments, "n_gpu", torch.cuda.device_count())
    if simcuda.ACTIVE:
        monkeypatch.setattr(torch.nn.parallel.comm, "broadcast_coalesced", copied)
        monkeypatch.setattr(torch.cuda.nccl, "is_available", lambda tensors: False)


def test_every_gpu_that_gets_a_replica_is_watched():
    report = train()
    labels = [gpu.device.label for gpu in report.run.gpus]
    assert labels == [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    assert (report.verdict.ran_on, untimed_warnings(report)) == ("gpu", [])


def test_the_forward_pass_is_said_to_be_unseen():
    assert "Not seen: ops of the forward pass" in train().verdict.summary


def test_time_in_the_forward_pass_is_not_taken_for_launches():
    report = train(Net(fault=lambda hidden: time.sleep(0.1) or hidden), Tokens(60))
    assert report.idle[0].where == "DataParallel's forward pass"
    assert "small-steps" not in [finding.code for finding in report.findings]
