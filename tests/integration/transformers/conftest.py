"""Fixtures of the Trainer's bed."""

import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def fresh_device(monkeypatch, tmp_path):
    """Accelerate takes the tests' device, and each Trainer writes into a folder of its own."""
    import torch
    from accelerate.state import AcceleratorState, GradientState
    from transformers import TrainingArguments

    from tools import device

    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", f"{device.DEVICE}:0")
    monkeypatch.setattr(TrainingArguments, "n_gpu", 1)  # with more, it would use DataParallel
    # With `torch_compile`, transformers and Accelerate each turn TF32 on for the whole process.
    allows_tf32 = torch.backends.cuda.matmul.allow_tf32
    monkeypatch.setattr("transformers.training_args.is_torch_tf32_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # TrainingArguments passes settings on through it
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    torch.backends.cuda.matmul.allow_tf32 = allows_tf32
    device.restore()
