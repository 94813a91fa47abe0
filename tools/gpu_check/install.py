"""Runs `pip install` with these arguments, and with a torch that the driver can run.

With no GPU it fails before any download. The variable TORCH names another version of torch.
"""

import os
import subprocess
import sys

from .driver import Driver, require_gpu

# PyPI has one build of each version. The first is the one that `tox -e cuda` tests.
TORCH_FOR_CUDA_13 = "2.14.1"
TORCH_FOR_CUDA_12 = "2.10.0"


def torch_version(driver: Driver) -> str:
    """CUDA 13 needs a driver that has it, and a GPU from Turing on."""
    runs_cuda_13 = driver.cuda >= (13, 0) and driver.capability >= (7, 5)
    return TORCH_FOR_CUDA_13 if runs_cuda_13 else TORCH_FOR_CUDA_12


def main() -> int:
    driver = require_gpu()
    torch = f"torch=={os.environ.get('TORCH') or torch_version(driver)}"
    print(f"Installing {torch}, which is several GB the first time.", flush=True)
    return subprocess.call([sys.executable, "-m", "pip", "install", "-q", torch, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
