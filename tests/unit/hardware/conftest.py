from types import SimpleNamespace

import pytest


@pytest.fixture
def clock(monkeypatch):
    """Time stands still, except when the test changes `clock.now`."""
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr("utilcallbacks.runtime.clock.now", lambda: clock.now)
    return clock
