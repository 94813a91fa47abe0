"""Keras 2 (`tf_keras`) on TensorFlow, with the simulated GPU. Without it, the bed is skipped."""

import importlib.util

import pytest

INSTALLED = importlib.util.find_spec("tf_keras") is not None

if INSTALLED:
    from tools.simgpu import tf_device

    tf_device.install()


class _Absent(pytest.File):
    def collect(self):
        yield _Skipped.from_parent(self, name="all")


class _Skipped(pytest.Item):
    def runtest(self):
        pytest.skip("tf_keras is not installed")


def pytest_pycollect_makemodule(module_path, parent):
    """A skipped test stands for each file, as pytest fails a run that collects nothing."""
    return None if INSTALLED else _Absent.from_parent(parent, path=module_path)


@pytest.fixture(autouse=True)
def fresh_device(first_reading):
    yield
    tf_device.set_matmul_seconds(0)
