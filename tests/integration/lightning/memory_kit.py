"""What the tests about memory share."""

import gc

import pytest
import torch

from tools.device import DEVICE, gpu

MIB = 1 << 20


@pytest.fixture(autouse=True)
def nothing_is_kept_from_the_last_test():
    """It runs before `virtual_time`, whose driver would otherwise begin with a stale reading."""
    gc.collect()
    gpu.reset_memory()


def block(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=DEVICE)
