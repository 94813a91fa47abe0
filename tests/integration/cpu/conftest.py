"""Fixtures of the bed that has no GPU."""

import pytest


@pytest.fixture(autouse=True)
def cpu_build(monkeypatch):
    """PyPI's torch for Linux is a CUDA build. A scenario that wants one says so."""
    import torch

    monkeypatch.setattr(torch.version, "cuda", None)
