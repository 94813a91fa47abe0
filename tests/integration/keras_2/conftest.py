"""Skips the bed where `tf_keras` is not installed."""

from importlib.util import find_spec

import pytest


class _Absent(pytest.File):
    def collect(self):
        item = _Skipped.from_parent(self, name="all")
        item.add_marker(pytest.mark.skip(reason="run it with: tox -e keras2"))
        yield item


class _Skipped(pytest.Item):
    def runtest(self):
        raise AssertionError("its mark skips it")

    def reportinfo(self):
        return self.path, 0, self.name


def pytest_pycollect_makemodule(module_path, parent):
    """A skipped test stands for each file, as pytest fails a run that collects nothing."""
    return None if find_spec("tf_keras") else _Absent.from_parent(parent, path=module_path)


@pytest.fixture(autouse=True)
def fresh_device():
    """Undo the duration that a test gave to matrix products."""
    from tools.simgpu import tf_device

    yield
    tf_device.set_matmul_seconds(0)
