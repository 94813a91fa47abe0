"""Marks that skip a test, and say why. Put one on a function, a `pytest.param` or `pytestmark`."""

from importlib.metadata import PackageNotFoundError, version

import pytest
from packaging.version import Version

from tools import simcuda


def needs(package, minimum, why):
    """Skip the test unless `package` is installed at version `minimum` or later.

    `why` says what an older one does: `needs("keras", "3.16", "fetches in the graph")`.
    """
    try:
        too_old = Version(version(package)) < Version(minimum)
    except PackageNotFoundError:
        return pytest.mark.skip(reason=f"{package} is not installed")
    return pytest.mark.skipif(too_old, reason=f"{package} before {minimum} {why}")


def not_on_simcuda(why):
    """Skip the test on the stand-in for CUDA. It still runs on a physical or a simulated GPU.

    `why` says what the stand-in lacks: `not_on_simcuda("has no NCCL")`.
    """
    return pytest.mark.skipif(simcuda.ACTIVE, reason=f"the stand-in for CUDA {why}")
