"""Fixtures of the Lightning bed."""

import logging
import sys

import pytest


@pytest.fixture(autouse=True)
def fresh_device():
    from tools import device

    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    yield
    device.restore()


@pytest.fixture
def tracer():
    """An op tracer with no model. The test fails if it leaves anything behind."""
    import torch

    from utilcallbacks.engines.torch.tracing import TorchTracer
    from utilcallbacks.runtime.sites import Sources

    def state():
        return sys.gettrace(), sys.getprofile(), torch.autograd._profiler_enabled()

    before, tracer = state(), TorchTracer([], [], Sources())
    yield tracer
    tracer.close()
    assert state() == before


@pytest.fixture
def x():
    """A batch on the device."""
    import torch

    from tests.integration.lightning.ops_kit import BATCH, WIDTH
    from tools.device import DEVICE

    return torch.ones(BATCH, WIDTH, device=DEVICE)
