"""A Trainer as one rank of a job over gloo, on the CPU."""

import os

from transformers import Trainer, TrainingArguments

from tests.integration.transformers.trainer_kit import QUIET, Net, Tokens, rows
from utilcallbacks.transformers import GPUMonitor


def accumulating(seen):
    os.environ.pop("ACCELERATE_TORCH_DEVICE", None)
    seen.monitor = GPUMonitor(output_dir=seen.folder)
    arguments = {"gradient_accumulation_steps": 2, "logging_steps": 2, "eval_strategy": "epoch"}
    trainer = Trainer(
        model=Net(),
        args=TrainingArguments(**QUIET, **arguments, use_cpu=True, ddp_backend="gloo"),
        train_dataset=Tokens(240),
        eval_dataset=Tokens(4),
        callbacks=[seen.monitor],
    )
    trainer.train()
    seen.rows = rows(trainer)
