"""Compiles the stand-in, and gives the environment that loads it."""

import os
from importlib.metadata import distribution
from pathlib import Path

from tools.simgpu import nvml
from tools.simgpu.build import include_folder, shared_library

from . import GPU_COUNT, SONAME

HERE = Path(__file__).parent
_DRIVER_SOURCES = ("device.cpp", "streams.cpp", "memory.cpp", "kernels.cpp", "sim.h")


def environment() -> dict[str, str]:
    """This process's environment, with the stand-in preloaded. Children inherit it."""
    driver = _build_driver()
    total_bytes = int(os.environ.get("SIMCUDA_MEMORY_MIB", 8192)) << 20
    variables = {
        "SIMCUDA": "1",
        "LD_PRELOAD": _prepend("LD_PRELOAD", f"{nvml.build(with_cuda=True)}:{driver}", ":"),
        "SIMGPU_NVML": _prepend("SIMGPU_NVML", f"count={GPU_COUNT},total={total_bytes}", ","),
        "TRITON_LIBCUDA_PATH": str(driver.parent),
    }
    if os.environ.get("SIMCUDA_NUMBERS") == "1":
        variables["SIMCUDA_NUMBERS_LIBRARY"] = str(_build_numbers())
    return os.environ | variables


def _prepend(variable: str, value: str, separator: str) -> str:
    return separator.join(filter(None, (value, os.environ.get(variable))))


def _build_driver() -> Path:
    """Compile the library that takes the driver's name.

    Being preloaded, it also wins over cudart, cuBLAS and cuDNN.
    """
    runtime = include_folder("nvidia-cuda-runtime", "cuda_runtime_api.h")
    crt = include_folder("triton", "crt/host_defines.h")  # the runtime's wheel lacks crt/
    flags = ["-std=c++20", "-O1", "-fvisibility=hidden", f"-Wl,-soname,{SONAME}"]
    flags += ["-isystem", str(runtime), "-idirafter", str(crt)]
    sources = [HERE / name for name in _DRIVER_SOURCES]
    return shared_library(sources, SONAME, flags, distribution("nvidia-cuda-runtime").version)


def _build_numbers() -> Path:
    """Compile the library that writes the CPU's results over each CUDA op's outputs."""
    torch = distribution("torch")
    root = torch.locate_file("torch")
    flags = ["-std=c++20", f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
    flags += ["-lc10", "-ltorch_cpu"]
    return shared_library([HERE / "numbers.cpp"], "libsimnumbers.so", flags, torch.version)
