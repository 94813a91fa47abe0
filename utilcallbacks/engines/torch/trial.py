"""Runs a tiny real op for `doctor`. It opens a GPU context, so it needs its own process."""

import torch

from ...records.environment import Build


def multiply(build: Build) -> tuple[str, bool, float]:
    """Square a 2x2 matrix of ones. Return the device's name, whether it is a GPU, and the sum."""
    kind = "cuda" if build.target == "rocm" else build.target
    ones = torch.ones(2, 2, device=kind if build.gpus else "cpu")
    product = ones @ ones
    return str(product.device), product.device.type != "cpu", float(product.sum())
