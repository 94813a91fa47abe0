"""What can stand between a framework and a GPU, each with its evidence and its own fix."""

import re
from typing import NamedTuple

from ..records.environment import Build, Gpu, Machine

NO_PERMISSION = 4
DRIVER_NOT_LOADED = 9
LIBRARY_NOT_FOUND = 12
GPU_IS_LOST = 15
MISMATCH = 18

_TARGET = {"NVIDIA": "cuda", "AMD": "rocm", "Intel": "xpu", "Apple": "mps"}
_TARGET_NAME = {"cuda": "CUDA", "rocm": "ROCm", "xpu": "XPU", "mps": "Metal"}
_ENGINE_NAME = {"tensorflow": "TensorFlow", "jax": "JAX"}
_DRIVER_FAULTS = {
    NO_PERMISSION: ("denies this process access", "Get access to /dev/nvidia*, or to a job's GPU"),
    DRIVER_NOT_LOADED: ("is not loaded", "Reboot; if it is still not loaded, reinstall the driver"),
    LIBRARY_NOT_FOUND: ("is not installed", "Install the NVIDIA driver"),
    GPU_IS_LOST: ("has lost the card", "Reboot, and check the card's power and cooling"),
    MISMATCH: ("differs in version from its kernel module, as after an upgrade", "Reboot"),
}


class Obstacle(NamedTuple):
    """A cause of `gpu-not-used`."""

    cause: str | None
    message: str  # a clause, with no full stop
    advice: str


def title(build: Build) -> str:
    """The engine and its version."""
    return f"{_ENGINE_NAME.get(build.engine, build.engine)} {build.version}"


def gpu_name(machine: Machine | None) -> str:
    """The GPU in question, with its article."""
    if machine is None:
        return "a GPU"
    if machine.cards:
        return f"the {_candidates(machine)[0].name or 'NVIDIA GPU'}"
    if machine.nvidia_on_bus or machine.nvidia_nodes:
        return "the NVIDIA GPU"
    return f"the {machine.other_gpu} GPU" if machine.other_gpu else "a GPU"


def wrong_build(machine: Machine, build: Build, vendor: str) -> Obstacle | None:
    """The build has no code for this maker's GPUs."""
    gpu = gpu_name(machine)
    release = tuple(map(int, re.findall(r"\d+", build.version)[:2]))
    if build.engine == "tensorflow" and machine.system == "Windows" and release >= (2, 11):
        return Obstacle(
            "tf-native-windows",
            f"{title(build)} cannot use {gpu}, as GPU support on native Windows ended with 2.10",
            "Run it under WSL2, or use another Keras backend, such as KERAS_BACKEND=torch.",
        )
    if build.target is None:
        return cpu_only(build, gpu, vendor, machine)
    if build.target != _TARGET.get(vendor):
        made_for = _TARGET_NAME.get(build.target, build.target)
        message = f"{title(build)} is built for {made_for}, which cannot drive {gpu}"
        return Obstacle("unsupported-card", message, _install(build, vendor, machine))
    return None


def cpu_only(build: Build, gpu: str, vendor: str, machine: Machine | None) -> Obstacle:
    """The build has no GPU code at all."""
    message = f"{title(build)} is a CPU-only build, so it cannot use {gpu}"
    return Obstacle("cpu-only-build", message, _install(build, vendor, machine))


def _install(build: Build, vendor: str, machine: Machine | None) -> str:
    kind = _TARGET_NAME.get(_TARGET.get(vendor, ""), vendor)
    if build.engine == "torch":
        return f"Install the {kind} build of torch from pytorch.org/get-started/locally."
    if vendor != "NVIDIA":
        return f"Install its plug-in or build for {kind}, or use Keras's torch backend."
    if build.engine == "tensorflow":
        return 'Replace it with the CUDA build: pip install "tensorflow[and-cuda]".'
    if machine and machine.system == "Windows":
        return "JAX has no CUDA build for native Windows: use WSL2, or Keras's torch backend."
    newest = machine and machine.driver_cuda and machine.driver_cuda >= (13, 0)
    recent = machine and all((card.capability or (0, 0)) >= (7, 5) for card in machine.cards)
    return f'Install its CUDA plug-in: pip install "jax[cuda{13 if newest and recent else 12}]".'


def access(machine: Machine, build: Build, vendor: str) -> Obstacle | None:
    """The container, the driver or a variable keeps the GPU from this process."""
    if vendor == "NVIDIA":
        return _container(machine) or _driver(machine) or _hidden(machine, build)
    if machine.container and not machine.other_nodes:
        files = "--device /dev/kfd --device /dev/dri" if vendor == "AMD" else "--device /dev/dri"
        return _no_access(f"Start the container with GPU access, as in docker run {files}.")
    return _hidden(machine, build)


def _no_access(advice: str) -> Obstacle:
    return Obstacle("no-container-access", "this container was given no GPU", advice)


def _container(machine: Machine) -> Obstacle | None:
    if not machine.container:
        return None
    if machine.cards:
        granted = machine.variables.get("NVIDIA_DRIVER_CAPABILITIES")
        if not granted or {"compute", "all"} & set(granted.split(",")):
            return None
        message = f"NVIDIA_DRIVER_CAPABILITIES={granted} gives this container no CUDA"
        advice = "Start the container with NVIDIA_DRIVER_CAPABILITIES=compute,utility."
        return Obstacle("no-container-access", message, advice)
    error = machine.nvml_error
    host_is_down = machine.nvidia_on_bus and not machine.nvidia_module
    if error in (None, NO_PERMISSION, LIBRARY_NOT_FOUND) or (
        error == DRIVER_NOT_LOADED and not host_is_down
    ):
        if (asked := machine.variables.get("NVIDIA_VISIBLE_DEVICES")) in ("", "void", "none"):
            return _no_access(
                "Start the container with GPU access, as in docker run --gpus all, and without "
                f"NVIDIA_VISIBLE_DEVICES={asked!r}."
            )
        seen = machine.nvidia_on_bus or machine.nvidia_module or machine.nvidia_nodes
        return _no_access(
            f"{'Start' if seen else 'If its host has one, start'} the container with GPU access: "
            "docker run --gpus all, apptainer --nv, or an nvidia.com/gpu limit in Kubernetes."
        )
    return None


def _driver(machine: Machine) -> Obstacle | None:
    error = machine.nvml_error
    # A Jetson has a working driver and no NVML.
    if machine.cards or (error == LIBRARY_NOT_FOUND and machine.nvidia_nodes):
        return None
    if error is None:
        message = "the NVIDIA driver shows this process no card"
        return Obstacle(None, message, "Under a scheduler, ask for a GPU; else see nvidia-smi.")
    fault, fix = _DRIVER_FAULTS.get(error, (f"fails with NVML error {error}", "See nvidia-smi"))
    if machine.container:
        fix = "See whether nvidia-smi works on the host, then start the container again"
    elif machine.wsl:
        fix = "Update the driver in Windows, remove any from inside WSL, and run wsl --shutdown"
    return Obstacle("driver-broken", f"the NVIDIA driver {fault}", f"{fix}.")


def _hidden(machine: Machine, build: Build) -> Obstacle | None:
    if machine.cards:
        hidden = not any(card.visible for card in machine.cards)
        names = ["CUDA_VISIBLE_DEVICES"] if hidden else []
    else:  # with no list of cards, only a mask that selects nothing anywhere is proof
        names = ["CUDA_VISIBLE_DEVICES"] if machine.other_gpu in (None, "AMD") else []
        names += ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"] * (machine.other_gpu == "AMD")
        names = [name for name in names if machine.variables.get(name) in ("", "-1")]
    if names:
        name = names[0]
        last = len(machine.cards) - 1
        numbers = f"card numbers from 0 to {last}" if last > 0 else "0"
        return Obstacle(
            "hidden-by-env",
            f"{name}={machine.variables.get(name, '')!r} hides {gpu_name(machine)}",
            f"Unset it, or set it to {numbers}. If a scheduler set it, ask that for a GPU instead.",
        )
    if build.hidden_by:
        return Obstacle(
            "hidden-by-env", f"{build.hidden_by} hides {gpu_name(machine)}", "Unset it."
        )
    return None


def unsupported_card(machine: Machine, build: Build) -> Obstacle | None:
    """The build has kernels for none of the cards that it may use."""
    found = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(build.kernels))
    kernels = [(kind, (int(major), int(minor))) for kind, major, minor in found]
    # Which card a number in the mask means is a guess, too weak to overrule the framework.
    cards = machine.cards if build.gpus else _candidates(machine)
    capabilities = [card.capability for card in cards if card.capability]
    if not kernels or not cards or len(capabilities) < len(cards):
        return None
    for capability in capabilities:
        for kind, needed in kernels:
            if capability >= needed and (kind == "compute" or capability[0] == needed[0]):
                return None
    capability = capabilities[0]
    lowest = min(needed for _, needed in kernels)
    has = f"{gpu_name(machine)} has compute capability {_dotted(capability)}"
    if capability < lowest:
        message = f"{has}, and {title(build)} needs {_dotted(lowest)} or more"
        advice = "Install an older build that still supports this card, or use a newer card."
    else:
        message = f"{has}, for which {title(build)} has no kernels"
        advice = "Install a build that supports this card; a recent card needs a recent CUDA build."
    return Obstacle("unsupported-card", message, advice)


def old_driver(machine: Machine, build: Build) -> Obstacle | None:
    """A driver runs every build of its own major version of CUDA, but none of a later one."""
    if not (machine.driver_cuda and build.cuda) or machine.driver_cuda[0] >= build.cuda[0]:
        return None
    driver = f"driver {machine.driver}" if machine.driver else "the driver"
    where = " on the host" if machine.container else " in Windows" if machine.wsl else ""
    return Obstacle(
        "driver-too-old",
        f"{driver} supports CUDA {_dotted(machine.driver_cuda)} at most, and {title(build)} is "
        f"built for CUDA {_dotted(build.cuda)}",
        f"Install a newer NVIDIA driver{where}, or a build for CUDA {machine.driver_cuda[0]}.",
    )


def missing_library(machine: Machine, build: Build) -> Obstacle | None:
    """The build loads CUDA's libraries at run time, and some are not there."""
    if not build.missing_libraries:
        return None
    names = build.missing_libraries[:3]
    more = len(build.missing_libraries) - 3
    listed = ", ".join(names) + (f" and {more} more" if more > 0 else "")
    extra = f"cuda{build.cuda[0]}" if build.engine == "jax" and build.cuda else "and-cuda"
    return Obstacle(
        "missing-library",
        f"{title(build)} cannot load {listed}, so it skips {gpu_name(machine)}",
        f'Install the CUDA libraries: pip install "{build.engine}[{extra}]=={build.version}".',
    )


def _candidates(machine: Machine) -> list[Gpu]:
    return [card for card in machine.cards if card.visible] or list(machine.cards)


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
