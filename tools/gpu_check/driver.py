"""Asks NVIDIA's driver for a GPU. It needs no package, so it can run before any is installed."""

import ctypes
import sys
from typing import NamedTuple

_LIBRARY = "libcuda.so.1"
_CAPABILITY_MAJOR = 75  # of CUdevice_attribute
_CAPABILITY_MINOR = 76


class Driver(NamedTuple):
    """The newest CUDA that the driver runs, and the compute capability of its first GPU."""

    cuda: tuple[int, int]
    capability: tuple[int, int]


def require_gpu() -> Driver:
    """Returns what the driver says, or exits with the reason why there is no GPU."""
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        sys.exit(no_gpu_message(f"NVIDIA's driver ({_LIBRARY}) is not installed"))

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        if error := getattr(library, function)(ctypes.byref(answer), *arguments):
            sys.exit(no_gpu_message(f"the driver's {function} gave CUDA error {error}"))
        return answer.value

    if error := library.cuInit(0):
        sys.exit(no_gpu_message(f"the driver's cuInit gave CUDA error {error}"))
    device = ask("cuDeviceGet", 0)
    major, rest = divmod(ask("cuDriverGetVersion"), 1000)
    return Driver(
        cuda=(major, rest // 10),
        capability=(
            ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device),
            ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, device),
        ),
    )


def no_gpu_message(reason: str) -> str:
    return (
        f"No GPU can be used, so nothing was run: {reason}.\n"
        "This check needs Linux and an NVIDIA GPU: see `nvidia-smi` and CUDA_VISIBLE_DEVICES.\n"
        "`tox -e cuda` runs the same scenarios on a stand-in for CUDA."
    )
