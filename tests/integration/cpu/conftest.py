"""torch with no device. The simulated NVML decides whether the machine has a card."""

import pytest

from tools.simgpu import nvml

nvml.install()


@pytest.fixture(autouse=True)
def cpu_build(monkeypatch):
    """PyPI's torch for Linux is a CUDA build. A scenario that wants one says so."""
    import torch

    monkeypatch.setattr(torch.version, "cuda", None)
