"""Fixtures of the CUDA bed."""

import logging

import pytest

from tools import simcuda


@pytest.fixture(autouse=True)
def fresh_device():
    from tools import device

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    yield
    device.restore()


@pytest.fixture
def stand_in():
    """For a scenario that needs the truth which only the stand-in can tell."""
    if not simcuda.ACTIVE:
        pytest.skip("needs the stand-in: python -m tools.simcuda")
    return simcuda
