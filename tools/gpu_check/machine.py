"""Describes the GPU and the software, with nothing that identifies the user or the host."""

import os
import platform
import shutil
import subprocess
import sys
from collections import Counter
from importlib.metadata import distributions

from .driver import no_gpu_message, require_gpu
from .parts import ROOT

PACKAGES = ("utilcallbacks", "lightning", "keras", "transformers", "accelerate", "nvidia-ml-py")


def describe() -> dict[str, str]:
    """The summary's first lines. Exits if torch can use no GPU."""
    driver = require_gpu()
    import torch

    cuda = ".".join(map(str, driver.cuda))
    build = f"torch {torch.__version__} for CUDA {torch.version.cuda or 'none'}"
    if not torch.cuda.is_available():
        sys.exit(no_gpu_message(f"{build} cannot use this driver, which has CUDA {cuda}"))
    gpus = Counter(
        f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB, compute {gpu.major}.{gpu.minor})"
        for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    )
    installed = {one.name: one.version for one in distributions()}
    versions = (f"{name} {installed.get(name, 'missing')}" for name in PACKAGES)
    cores = len(os.sched_getaffinity(0))
    return {
        "GPU": ", ".join(f"{count} x {gpu}" for gpu, count in gpus.items()),
        "Driver": f"{_driver_version()}, CUDA {cuda}",
        "System": f"{platform.system()} on {platform.machine()}, {cores} cores",
        "Versions": ", ".join([f"Python {platform.python_version()}", build, *versions]),
        "Commit": _commit(),
    }


def _driver_version() -> str:
    import pynvml

    try:
        pynvml.nvmlInit()
        version = pynvml.nvmlSystemGetDriverVersion()
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return f"unknown (NVML: {error})"
    return version


def _commit() -> str:
    if not shutil.which("git"):
        return "unknown"
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    return done.stdout.strip() or "unknown"
