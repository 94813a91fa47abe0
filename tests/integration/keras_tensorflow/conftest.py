import pytest


@pytest.fixture(autouse=True)
def fresh_device():
    """Undo the duration that a test gave to matrix products."""
    from tools.simgpu import tf_device

    yield
    tf_device.set_matmul_seconds(0)
