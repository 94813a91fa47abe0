import pytest


@pytest.fixture(autouse=True)
def fresh_device():
    """Undo what a test changed on the device."""
    from tools import device

    yield
    device.restore()
