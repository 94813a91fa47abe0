"""A stand-in for CUDA under the real CUDA build of torch: `python -m tools.simcuda COMMAND...`.

The functions here are for the command's own process. README.md says what is modelled.
"""

import ctypes
import functools
import os
import time

GPU_COUNT = 2
SONAME = "libcuda.so.1"
ACTIVE = "SIMCUDA" in os.environ  # whether this process runs on the stand-in

# The fields of `Counters` in sim.h.
_COUNTERS = (
    "kernels",
    "syncs",
    "queries",
    "h2d_bytes",
    "d2h_bytes",
    "mallocs",
    "frees",
    "replays",
    "capture_errors",
)


def set_kernel_seconds(seconds: float) -> None:
    """How long each kernel, and each call into cuBLAS or cuDNN, keeps the device busy."""
    _library().sim_set_kernel_seconds(seconds)


def launch(seconds: float, device: object = None) -> None:
    """Queue one kernel of this length on torch's current stream, and return at once."""
    import torch

    with torch.cuda.device(device):
        stream = torch.cuda.current_stream().cuda_stream
        torch.cuda.check_error(_library().sim_launch(stream, seconds))


def contexts() -> list[int]:
    """The GPUs, by NVML's index, on which this process has made a context."""
    return [gpu for gpu in range(GPU_COUNT) if _library().sim_has_context(gpu)]


def stats(gpu: int | None = None) -> dict[str, float]:
    """The truth so far. `gpu` narrows `busy_s` and `live_bytes`, and not the counters."""
    library = _library()
    gpus = range(GPU_COUNT) if gpu is None else [gpu]
    counts = library.sim_counters()[: len(_COUNTERS)]
    return {
        "now": time.monotonic(),
        "busy_s": sum(map(library.sim_busy_seconds, gpus)),
        "live_bytes": sum(map(library.sim_live_bytes, gpus)),
        **dict(zip(_COUNTERS, counts, strict=True)),
    }


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(SONAME)
    library.sim_busy_seconds.restype = ctypes.c_double
    library.sim_live_bytes.restype = ctypes.c_double
    library.sim_counters.restype = ctypes.POINTER(ctypes.c_long)
    library.sim_launch.argtypes = [ctypes.c_void_p, ctypes.c_double]
    library.sim_set_kernel_seconds.argtypes = [ctypes.c_double]
    return library
