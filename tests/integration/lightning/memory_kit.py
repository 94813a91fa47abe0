"""What the tests about memory share."""

import torch

from tools.device import DEVICE

MIB = 1 << 20


def block(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=DEVICE)
