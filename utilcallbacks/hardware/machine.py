"""A survey of the machine's GPUs and driver, and of what stands between them and this process."""

import os
import platform
from pathlib import Path

from msgspec.structs import replace

from ..records.environment import Machine
from ..records.units import GIB
from .backend import GpuBackend

# The environment variables that hide or choose a GPU.
VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "NVIDIA_DRIVER_CAPABILITIES",
    "KERAS_TORCH_DEVICE",
)
_CONTAINER_FILES = (".dockerenv", "run/.containerenv", ".singularity.d")
_CONTAINER_VARIABLES = ("KUBERNETES_SERVICE_HOST", "container", "ENROOT_PID")
_CONTAINER_CGROUPS = ("/docker/", "/docker-", "kubepods", "/libpod-", "/lxc/")
_NVIDIA_NODES = ("dev/nvidia[0-9]*", "dev/nvhost-gpu", "dev/nvgpu")  # the last two on Jetson
_OTHER_NODES = {"AMD": "dev/kfd", "Intel": "dev/dri/renderD*"}
# PCI vendor ids and device classes.
_NVIDIA = "0x10de"
_AMD = "0x1002"
_INTEL = "0x8086"
_DISPLAY_CLASS = "0x03"
_ACCELERATOR_CLASS = "0x12"
# AMD's integrated graphics are told from its discrete GPUs by the little memory set aside for them.
_INTEGRATED_BYTES = 4 * GIB


def survey(backend: GpuBackend, root: Path = Path("/")) -> Machine:
    """Describe the machine whose files are under `root`. It may block in a driver."""
    system = platform.system()
    linux = system == "Linux"
    machine = Machine(
        system,
        wsl=linux and "microsoft" in platform.release().lower(),
        container=linux and _in_container(root),
        variables={name: os.environ[name] for name in VARIABLES if name in os.environ},
    )
    machine = backend.survey(machine)
    if machine.cards:
        return machine
    if system == "Darwin":
        apple = platform.machine() == "arm64"
        return replace(machine, nvidia_on_bus=0, other_gpu="Apple" if apple else None)
    return _with_system_files(machine, root) if linux else machine


def _with_system_files(machine: Machine, root: Path) -> Machine:
    """Add what Linux shows of GPUs without their driver. A container sees its host's bus."""
    devices = _glob(root, "sys/bus/pci/devices/*")
    gpus = [
        (device, _read(device / "vendor"))
        for device in devices
        if _read(device / "class").startswith((_DISPLAY_CLASS, _ACCELERATOR_CLASS))
    ]
    other = next(filter(None, (_other_vendor(*gpu) for gpu in gpus)), None)
    # WSL shows a virtual adapter whatever the GPU is, and some sandboxes show no bus at all.
    bus_is_real = devices and not machine.wsl
    return replace(
        machine,
        nvidia_on_bus=sum(vendor == _NVIDIA for _, vendor in gpus) if bus_is_real else None,
        nvidia_module=os.path.exists(root / "proc/driver/nvidia/version"),
        nvidia_nodes=any(_glob(root, pattern) for pattern in _NVIDIA_NODES),
        other_gpu=other,
        other_nodes=other is not None and bool(_glob(root, _OTHER_NODES[other])),
    )


def _other_vendor(device: Path, vendor: str) -> str | None:
    """The vendor of a PCI device, if it is a GPU worth training on and is not NVIDIA's."""
    if vendor == _AMD:
        memory = _read(device / "mem_info_vram_total")
        return "AMD" if memory.isdigit() and int(memory) > _INTEGRATED_BYTES else None
    # Intel's integrated graphics sit on bus 0, and its other accelerators are not GPUs.
    if vendor == _INTEL and ":00:" not in device.name:
        return "Intel" if _read(device / "class").startswith(_DISPLAY_CLASS) else None
    return None


def _in_container(root: Path) -> bool:
    if any(os.path.exists(root / name) for name in _CONTAINER_FILES):
        return True
    if any(os.environ.get(name) for name in _CONTAINER_VARIABLES):
        return True
    cgroups = _read(root / "proc/1/cgroup")
    return any(name in cgroups for name in _CONTAINER_CGROUPS)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _glob(root: Path, pattern: str) -> list[Path]:
    try:
        return sorted(root.glob(pattern))
    except OSError:
        return []
