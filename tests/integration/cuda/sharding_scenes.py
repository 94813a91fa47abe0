"""DeepSpeed, and the trainers' own FSDP, which need torch's CUDA build.

The stand-in has no NCCL, so there the ranks talk through gloo.
"""

import os

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

import utilcallbacks.lightning
import utilcallbacks.torch
from tests.integration.kit_job import RANK
from tools import simcuda
from tools.small_fit import QUIET

WIDTH = 64
STEPS = 8
RANKS = int(os.environ["WORLD_SIZE"])

os.environ.update(DS_ACCELERATOR="cuda", HF_HUB_OFFLINE="1", TRITON_CACHE_DIR="triton")
torch.cuda.set_device(RANK)
dist.init_process_group("gloo" if simcuda.ACTIVE else "nccl")


class Net(pl.LightningModule):
    def __init__(self, fault=lambda h: h):
        super().__init__()
        self.body = torch.nn.Linear(WIDTH, WIDTH)
        self.head = torch.nn.Linear(WIDTH, WIDTH)
        self.fault = fault

    def forward(self, x, labels=None):
        x = x.to("cuda", self.head.weight.dtype)
        return {"loss": self.head(self.fault(self.body(x))).square().mean()}

    def training_step(self, batch, index):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def _samples():
    return [{"x": torch.ones(WIDTH)}] * (4 * STEPS * RANKS)


def config(stage, *offloads):
    """torch's AdamW stands for DeepSpeed's CPU Adam, which takes a minute to compile."""
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    zero |= {"stage3_param_persistence_threshold": 0} if stage == 3 else {}
    zero |= {f"offload_{what}": {"device": "cpu"} for what in offloads}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": True},
    }


def initialize(settings, **options):
    import deepspeed

    net = Net(**options)
    engine, optimizer, *_ = deepspeed.initialize(
        model=net, optimizer=net.configure_optimizers(), config=settings
    )
    return engine, optimizer


def _loop(seen, settings, **options):
    engine, optimizer = initialize(settings, **options)
    with utilcallbacks.torch.GPUMonitor(engine, optimizer) as seen.monitor:
        for batch in seen.monitor.epoch([torch.ones(4, WIDTH, device="cuda")] * STEPS):
            engine.backward(engine(batch)["loss"])
            engine.step()


def _lightning(seen, strategy, **options):
    seen.monitor = utilcallbacks.lightning.GPUMonitor()
    options |= {"accelerator": "cuda", "devices": RANKS, "max_epochs": 1, **QUIET}
    trainer = pl.Trainer(strategy=strategy, callbacks=[seen.monitor], **options)
    trainer.fit(Net(), torch.utils.data.DataLoader(_samples(), batch_size=4))


def _trainer(seen, **arguments):
    from accelerate.state import AcceleratorState

    from tests.integration.transformers import trainer_kit

    AcceleratorState._reset_state(reset_partial_state=True)
    seen.monitor = trainer_kit.GPUMonitor()
    arguments |= {"optim": "adamw_torch", "remove_unused_columns": False}
    trainer_kit.make(Net(), _samples(), [seen.monitor], **arguments).train()


def zero_1(seen):
    _loop(seen, config(1))


def zero_2(seen):
    _loop(seen, config(2))


def zero_3(seen):
    _loop(seen, config(3))


def zero_2_offloaded(seen):
    _loop(seen, config(2, "optimizer"))


def zero_3_offloaded(seen):
    _loop(seen, config(3, "optimizer", "param"))


def zero_3_with_a_fault(seen):
    _loop(seen, config(3, "optimizer", "param"), fault=lambda h: h.cpu().cumsum(1).cuda())


def lightning_zero_3_offloaded(seen):
    strategy = DeepSpeedStrategy(config=config(3, "optimizer", "param"))
    _lightning(seen, strategy, precision="bf16-true")


def trainer_zero_3_offloaded(seen):
    _trainer(seen, deepspeed=config(3, "optimizer", "param"), bf16=True)


def lightning_fsdp(seen):
    _lightning(seen, FSDPStrategy())


def lightning_fsdp_offloaded(seen):
    _lightning(seen, FSDPStrategy(cpu_offload=True))


def trainer_fsdp_offloaded(seen):
    _trainer(seen, fsdp="full_shard offload", fsdp_config={"min_num_params": 1000})
