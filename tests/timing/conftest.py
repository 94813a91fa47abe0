"""A few fits in real time, with real clocks, the real GIL and real loader workers.

Everything else about time is tested in virtual time. Run these with no other tests beside them.
Each fault is several times the size that warns, and each healthy twin is far below it.
"""

import sys

import pytest


@pytest.fixture(autouse=True)
def fresh_torch_device():
    yield
    if device := sys.modules.get("tools.device"):
        device.restore()
