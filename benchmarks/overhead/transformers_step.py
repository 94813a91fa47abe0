"""A step of Hugging Face's Trainer, with a small model."""

import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo  # or each forked process imports it, for its first optimizer
from transformers import PrinterCallback, Trainer, TrainingArguments
from typing_extensions import override

from utilcallbacks.transformers import GPUMonitor

from .pairs import Row
from .steps import StepDone, compare_steps
from .turns import Schedule

EPOCH_STEPS = 12_000
BATCH = 4


class Model(torch.nn.Module):
    """Two small layers, and a call of `after_forward` in each step."""

    def __init__(self, after_forward: Callable[[], None]) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 1))
        self.after_forward = after_forward

    @override
    def forward(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        loss = self.layers(inputs).square().mean()
        self.after_forward()
        return {"loss": loss}


class _OneGpu(TrainingArguments):
    n_gpu = 1  # with more, the Trainer would use DataParallel


def rows(seconds: float, rounds: int) -> Iterator[Row]:
    """What the monitor adds to a step."""
    title = "Hugging Face Trainer step"
    yield from compare_steps(title, fit, GPUMonitor, Schedule(seconds), rounds)


def fit(callbacks: list[Any], step_done: StepDone) -> None:
    """Train until `step_done` says to stop."""
    from tools.device import DEVICE

    def count_step() -> None:
        if step_done():
            trainer.control.should_training_stop = True

    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{DEVICE}:0"
    with tempfile.TemporaryDirectory() as folder:
        arguments = _OneGpu(
            output_dir=folder,
            per_device_train_batch_size=BATCH,
            num_train_epochs=1000,
            optim="adamw_torch",  # the simulator has no fused optimizer
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = [{"inputs": torch.ones(16)}] * (EPOCH_STEPS * BATCH)
        trainer = Trainer(Model(count_step), arguments, train_dataset=data, callbacks=callbacks)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
