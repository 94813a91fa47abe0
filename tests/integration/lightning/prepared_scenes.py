"""What each of two ranks does under Accelerate or Fabric. `kit_job` plays these."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from tests.integration.kit_job import RANK
from tests.integration.lightning.prepared_kit import Loop, Net, Rows, SvdOnCpu
from tools.device import PHYSICAL, gpu

if not PHYSICAL:
    gpu.trainer_kwargs(devices=2)["accelerator"].setup_device(torch.device("sim", RANK))
dist.init_process_group("gloo" if PHYSICAL else "cpu:gloo,sim:gloo")


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.ones(64, 16))


def _train(seen, library, dataset, **options):
    net = Net(SvdOnCpu())
    loop = Loop(library, DataLoader(dataset, batch_size=4), net, accumulate=2, **options)
    seen.rows = []
    loop.train(log=seen.rows.append)
    seen.monitor = loop.monitor
    dist.barrier()


def fabric(seen):
    _train(seen, "fabric", Rows(64))


def sharded(seen):
    _train(seen, "accelerate", Rows(64))


def split(seen):
    _train(seen, "accelerate", Rows(64), split_batches=True)


def dispatched(seen):
    _train(seen, "accelerate", Rows(64), dispatch_batches=True)


def sharded_stream(seen):
    _train(seen, "accelerate", Stream(), dispatch_batches=False)


def dispatched_slowly(seen):
    batches = DataLoader(Rows(240, 0.01), batch_size=4)
    loop = Loop("accelerate", batches, gpu_s=0.04, dispatch_batches=True)
    loop.train()
    seen.monitor = loop.monitor
    dist.barrier()
