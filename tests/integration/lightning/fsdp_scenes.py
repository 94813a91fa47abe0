"""torch's own FSDP on two ranks of the simulated GPU. Lightning's strategy for it needs CUDA."""

import contextlib

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from tests.integration.kit_job import RANK
from tests.integration.kit_lightning import loader
from tools.device import DEVICE, gpu
from utilcallbacks.torch import GPUMonitor

HERE = torch.device(DEVICE, RANK)

gpu.trainer_kwargs(devices=2)["accelerator"].setup_device(HERE)
gpu.set_busy_collectives(True)
# FSDP asks for streams of its own, and the simulated device has one.
torch.sim.Stream = lambda *_, **__: torch.accelerator.current_stream()
torch.sim.stream = lambda stream: contextlib.nullcontext()
LIBRARY = torch.library.Library("aten", "IMPL")
LIBRARY.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
dist.init_process_group("sim:gloo")


def _net():
    return torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))


def _sharded(**options):
    net, mesh = _net().to(HERE), init_device_mesh(DEVICE, (2,))
    for module in (*net, net):
        fsdp.fully_shard(module, mesh=mesh, **options)
    return net


def _train(seen, net, steps=8, gpu_s=0.002):
    optimizer = torch.optim.Adam(net.parameters())
    with GPUMonitor(net, optimizer) as seen.monitor:
        for batch in seen.monitor.epoch(loader(steps)):
            loss = net(batch.to(HERE)).square().mean()
            gpu.launch(gpu_s)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def sharded(seen):
    _train(seen, _sharded())


def offloaded(seen):
    _train(seen, _sharded(offload_policy=fsdp.CPUOffloadPolicy()))


def flat(seen):
    _train(seen, fsdp.FullyShardedDataParallel(_net(), device_id=HERE))


def flat_offloaded(seen):
    offload = fsdp.CPUOffload(offload_params=True)
    _train(seen, fsdp.FullyShardedDataParallel(_net(), device_id=HERE, cpu_offload=offload))


def straggler(seen):
    _train(seen, _sharded(), steps=20, gpu_s=0.1 if RANK else 0.02)
