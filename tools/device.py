"""The torch device of this process: the simulated one, or a CUDA GPU under `pytest -m gpu`."""

import os
import sys

import torch

from tools.simgpu import cuda_device, torch_device

PHYSICAL = os.environ.get("TEST_DEVICE") == "cuda"
MISSING = PHYSICAL and not torch.cuda.is_available()
DEVICE = "cuda" if PHYSICAL else "sim"
gpu = cuda_device if PHYSICAL else torch_device

if not MISSING:
    gpu.install()


def restore():
    """Undo what a scenario did to the device."""
    torch.get_device_module(DEVICE).synchronize()
    gpu.reset_memory()
    # Once anything has been compiled, the first validation step is passed over.
    getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).clear()
    if not PHYSICAL:
        gpu.set_kernel_seconds(0)
