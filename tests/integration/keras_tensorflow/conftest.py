"""Keras on TensorFlow, with the simulated GPU."""

import os

import pytest

os.environ["KERAS_BACKEND"] = "tensorflow"

from tools.simgpu import tf_device

tf_device.install()


@pytest.fixture(autouse=True)
def fresh_device(first_reading):
    yield
    tf_device.set_matmul_seconds(0)
