"""Keras on torch, with a GPU."""

import os

import pytest

os.environ["KERAS_BACKEND"] = "torch"


def pytest_collection(session):
    from tests.scenarios import device

    os.environ["KERAS_TORCH_DEVICE"] = "cpu" if device.MISSING else device.DEVICE


@pytest.fixture(autouse=True)
def fresh_device():
    from tests.scenarios import device

    yield
    device.restore()
