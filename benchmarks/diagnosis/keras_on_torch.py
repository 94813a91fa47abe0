"""The layers that take GPU time and that hold a fault, on torch."""

import keras
import torch

from tools.device import DEVICE, gpu

from . import work
from .torch_parts import place

drain = torch.get_device_module(DEVICE).synchronize


class Apply(keras.layers.Layer):
    """Calls `function` with its input, and passes the input on."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        self.function(x)
        return x

    def compute_output_shape(self, shape):
        return shape


def gpu_layer(setup):
    """A layer that keeps the GPU busy for `setup.gpu` milliseconds."""
    return Apply(lambda x: gpu.launch(setup.gpu / 1e3))


def fault_layer(setup):
    """A layer that runs the setup's work on the CPU and its host code."""
    placed = place(setup)

    def fault(x):
        if placed:
            placed(x)
        if setup.host and setup.host_in == "step":
            work.KINDS[setup.host_by](setup.host, x)

    return Apply(fault)
