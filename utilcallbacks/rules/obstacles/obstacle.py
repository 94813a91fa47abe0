"""An obstacle, and the names of the GPU and the engine that it stands between."""

from typing import NamedTuple

from ...capabilities import engine_named
from ...records.environment import Build, DriverError, ListedGpu, Machine


class Obstacle(NamedTuple):
    """Something that stands between an engine and a GPU, with its fix."""

    cause: str | None
    message: str  # a clause, with no full stop
    advice: str


def vendor_of(machine: Machine, build: Build) -> str | None:
    """Whose GPU there is evidence of, if anyone's."""
    error = machine.nvml_error
    if machine.cards:
        return machine.cards[0].vendor
    if machine.nvidia_on_bus or machine.nvidia_nodes:
        return "NVIDIA"
    if machine.other_gpu:
        return machine.other_gpu
    if machine.nvidia_on_bus == 0 and (machine.system != "Linux" or machine.wsl):
        return None  # a library that was left behind fails in many ways
    if error not in (None, DriverError.LIBRARY_NOT_FOUND, DriverError.DRIVER_NOT_LOADED):
        return "NVIDIA"  # only a running driver gives the other errors
    if machine.notebook:
        return None  # its runtimes have CUDA builds with or without a GPU
    if machine.container:
        # Where a sandbox hides the bus, the only sign is an image with a whole CUDA stack.
        # TensorFlow's default wheel, without the libraries, is none.
        is_made_for_gpu = build.target == "cuda" and not build.missing_libraries
        return "NVIDIA" if is_made_for_gpu and machine.nvidia_on_bus is None else None
    # Cloud images ship a driver, so one that is not loaded counts only where the bus cannot tell.
    idle_driver = error == DriverError.DRIVER_NOT_LOADED
    return "NVIDIA" if idle_driver and machine.nvidia_on_bus is None else None


def title_of(build: Build) -> str:
    """The engine and its version."""
    return f"{engine_named(build.engine).title} {build.version}"


def gpu_name(machine: Machine | None) -> str:
    """The GPU in question, with its article."""
    if machine is None:
        return "a GPU"
    if machine.cards:
        gpu = visible_gpus(machine)[0]
        return f"the {gpu.name}" if gpu.name else f"the {gpu.vendor} GPU"
    if machine.nvidia_on_bus or machine.nvidia_nodes:
        return "the NVIDIA GPU"
    if machine.tpu:
        return "the TPU"
    return f"the {machine.other_gpu} GPU" if machine.other_gpu else "a GPU"


def visible_gpus(machine: Machine) -> list[ListedGpu]:
    """The GPUs that this process may use, or all of them if it may use none."""
    return [gpu for gpu in machine.cards if gpu.visible] or list(machine.cards)
