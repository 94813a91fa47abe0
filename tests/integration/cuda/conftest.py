"""What only torch's CUDA build has: graphs, streams, contexts. It runs under `-m gpu` alone."""

import logging
import os

import pytest

from tools import simcuda


def pytest_ignore_collect():
    return None if os.environ.get("TEST_DEVICE") == "cuda" else True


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
