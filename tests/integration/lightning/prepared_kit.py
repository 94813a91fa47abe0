"""A small loop whose model, optimizer and loader Accelerate or Fabric has prepared."""

import contextlib
import os
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.utils.data import Dataset

from tests.integration.kit import whole
from tests.integration.kit_job import RANK
from tests.marks import needs
from tools.device import DEVICE, PHYSICAL, gpu
from utilcallbacks.torch import GPUMonitor

has_accelerate = needs("accelerate", "1.2", "is not supported")
each_library = pytest.mark.parametrize(
    "library", [pytest.param("accelerate", marks=has_accelerate), "fabric"]
)


class Rows(Dataset):
    """Each sample takes `seconds` to read."""

    def __init__(self, count, seconds=0.0):
        self.count = count
        self.seconds = seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.seconds:
            time.sleep(self.seconds)
        return torch.full((16,), index / self.count)


class Net(nn.Module):
    def __init__(self, head=None):
        super().__init__()
        self.body = nn.Linear(16, 16)
        self.head = head or nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.body(x)).square().mean()


class SvdOnCpu(nn.Module):
    def forward(self, x):
        return x * torch.linalg.svdvals(x.detach().float().cpu()).to(x.device)[0]


def reset_accelerate():
    """Accelerate keeps its settings in singletons, which would outlast a test."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture
def fresh_accelerate():
    yield
    reset_accelerate()


def _device():
    """On CUDA both ranks of a job use the first GPU, so that one is enough."""
    return torch.device(DEVICE, 0 if PHYSICAL else RANK)


def new_accelerator(precision=None, accumulate=1, **loader_options):
    from accelerate import Accelerator, DataLoaderConfiguration

    reset_accelerate()
    with mock.patch.dict(os.environ, {"ACCELERATE_TORCH_DEVICE": str(_device())}):
        return Accelerator(
            cpu=dist.is_initialized(),  # so that it exchanges over gloo; the device is as above
            mixed_precision=precision,
            gradient_accumulation_steps=accumulate,
            dataloader_config=DataLoaderConfiguration(**loader_options),
        )


class _GlooStrategy(DDPStrategy):
    root_device = property(lambda self: _device())

    def _determine_ddp_device_ids(self):
        return None


def new_fabric(precision=None):
    precision = {None: None, "bf16": "bf16-mixed", "fp16": "16-mixed"}[precision]
    if not dist.is_initialized():
        return Fabric(precision=precision, **gpu.trainer_kwargs("lightning.fabric"))
    accelerator = gpu.trainer_kwargs("lightning.fabric", devices=2)["accelerator"]
    strategy = _GlooStrategy(parallel_devices=[_device()] * 2, process_group_backend="gloo")
    fabric = Fabric(accelerator=accelerator, strategy=strategy, precision=precision)
    fabric.launch()
    return fabric


class Loop:
    """Each step queues `gpu_s` of GPU time. One in `accumulate` updates the weights."""

    def __init__(self, library, batches, net=None, gpu_s=0.0, accumulate=1, **options):
        self.library = library
        self.gpu_s = gpu_s
        self.accumulate = accumulate
        net = net or Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
        if library == "accelerate":
            self.runner = new_accelerator(accumulate=accumulate, **options)
            self.model, self.optimizer, self.batches = self.runner.prepare(net, optimizer, batches)
        else:
            self.runner = new_fabric(**options)
            self.model, self.optimizer = self.runner.setup(net, optimizer)
            self.batches = self.runner.setup_dataloaders(batches)

    def step(self, index, batch):
        is_accelerate = self.library == "accelerate"
        with self.runner.accumulate(self.model) if is_accelerate else contextlib.nullcontext():
            loss = self.model(batch)
            gpu.launch(self.gpu_s)
            self.runner.backward(loss)
            if is_accelerate or (index + 1) % self.accumulate == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()
        return loss

    def train(self, epochs=1, after_step=None, **options):
        """Returns the monitor's report."""
        self.monitor = GPUMonitor(self.model, self.optimizer, **options)
        with self.monitor as monitor:
            for _ in range(epochs):
                for index, batch in enumerate(monitor.epoch(self.batches)):
                    loss = self.step(index, batch)
                    if after_step:
                        after_step(loss)
        return whole(monitor.report)
