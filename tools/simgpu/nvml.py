"""The NVML library that the real `pynvml` loads in place of the driver's."""

import ctypes
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .build import HERE, include_folder, shared_library

SONAME = "libnvidia-ml.so.1"
TOTAL_BYTES = 8192 << 20
OVERHEAD_BYTES = (128 + 600) << 20  # what the driver reserves, and a followed device's context
PERIOD_S = 0.2  # between two readings that the driver publishes
NOT_AVAILABLE = (1 << 64) - 1  # a process's memory that `pynvml` gives as None


class Process(NamedTuple):
    """An entry in a GPU's process list. A field left None keeps its default."""

    pid: int | None = None
    mem: int | None = None  # bytes, or NOT_AVAILABLE
    util: int | None = None  # percent


def build(with_cuda: bool = False) -> Path:
    """Compile the library. `with_cuda` adds the symbols that a CUDA build of torch calls."""
    headers = include_folder("nvidia-nvml-dev", "nvml.h")
    flags = ["-O1", f"-I{headers}", f"-Wl,-soname,{SONAME}", "-lpthread"]
    if os.environ.get("SIMGPU_OLD_DRIVER"):
        flags.append("-DOLD_DRIVER")
    if with_cuda:
        flags.append("-DWITH_CUDA")
    return shared_library([HERE / "nvml.c"], SONAME, flags)


@functools.cache
def install() -> ctypes.CDLL:
    """Load the library. Call before the first `nvmlInit`; it stays for the process's life."""
    # tools/simcuda has preloaded its own build.
    library = ctypes.CDLL(SONAME if "SIMCUDA" in os.environ else str(build()))
    library.fake_set.argtypes = [ctypes.c_char_p, ctypes.c_ulonglong]
    library.fake_get.restype = ctypes.c_ulonglong
    return library


def put(key: str, value: int | str) -> None:
    """Set a reading, a name, an error or a delay; nvml.c lists the keys."""
    if isinstance(value, str):
        install().fake_set_text(key.encode(), value.encode())
    else:
        install().fake_set(key.encode(), value)


def put_processes(index: int, processes: Sequence[Process]) -> None:
    """List these on GPU `index`. By default the first is this process and the others are idle."""
    put(f"{index}.nproc", len(processes))
    for position, process in enumerate(processes):
        for field, value in process._asdict().items():
            if value is not None:
                put(f"{index}.proc.{position}.{field}", value)


def reset() -> None:
    """Forget all that was put, and the call counts; `SIMGPU_NVML` applies again.

    The reference count stays, and so does a followed GPU, with enough GPUs to include it.
    """
    install().fake_reset()


def get(key: str) -> int:
    """Read a key back, or a counter such as `calls.nvmlShutdown`."""
    return int(install().fake_get(key.encode()))


def use_clock(now: object = None, epoch: float = 0, sleep: object = None) -> None:
    """Run on a virtual clock, or with no arguments on the real one. Call after the devices' own.

    `now` points to a C double of seconds, `epoch` is the Unix time of its zero, and `sleep` is a C
    function of seconds. The caller then has to call `publish` every `PERIOD_S`.
    """
    install().fake_use_clock(now, ctypes.c_double(epoch), sleep)


def publish() -> None:
    """End the driver's period: each followed GPU gets new readings."""
    install().fake_publish()


def name(index: int) -> str:
    """The name of NVML's device `index`."""
    text = ctypes.create_string_buffer(96)
    install().fake_get_text(index, b"name", b"Simulated GPU", text)
    return text.value.decode()


def uuid(index: int) -> str:
    """The UUID of NVML's device `index`, or of its first MIG slice, with no prefix, as in torch."""
    return f"{0xF00D0000 + index:08x}-aaaa-bbbb-cccc-{index:012x}"


def follow(device: ctypes.CDLL, index: int, ordinal: int = -1) -> None:
    """Derive the utilization, memory and power of NVML's device `index` from a simulated device.

    `ordinal` picks one of the library's devices; by default they count as one. After another call
    for the same device, the GPU that followed it keeps its final readings.
    """
    install().fake_attach(ordinal, index, device.sim_busy_seconds, device.sim_live_bytes)


def set_following(on: bool) -> None:
    """Suspend or resume every `follow`. A change also does a `reset`."""
    install().fake_pause(not on)
