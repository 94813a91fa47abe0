"""Keras on torch, with a GPU."""

import os

import pytest

os.environ["KERAS_BACKEND"] = "torch"


def pytest_collection(session):
    from tests.scenarios import device

    os.environ["KERAS_TORCH_DEVICE"] = "cpu" if device.MISSING else device.DEVICE
    from keras.src.backend.torch import core

    core.DEFAULT_DEVICE = os.environ["KERAS_TORCH_DEVICE"]  # an older Keras does not read it


@pytest.fixture(autouse=True)
def fresh_device():
    from tests.scenarios import device

    yield
    device.restore()
