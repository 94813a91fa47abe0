"""A survey of the machine's GPUs and driver, and of what stands between them and this process."""

import os
import platform
from pathlib import Path

from msgspec.structs import replace

from ..records.environment import Gpu, Machine
from ..records.units import GIB
from .nvml import Nvml
from .visibility import visible_cards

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
_NVIDIA = "0x10de"
_AMD = "0x1002"
_INTEL = "0x8086"
_DISPLAY_CLASS = "0x03"
_ACCELERATOR_CLASS = "0x12"
# AMD's integrated graphics are told from its cards by the little memory set aside for them.
_INTEGRATED_BYTES = 4 * GIB


def survey(nvml: Nvml, root: Path = Path("/")) -> Machine:
    """Describe the machine whose files are under `root`. It blocks for as long as NVML does."""
    system = platform.system()
    linux = system == "Linux"
    machine = Machine(
        system,
        wsl=linux and "microsoft" in platform.release().lower(),
        container=linux and _in_container(root),
        nvml_error=nvml.init_error,
        variables={name: os.environ[name] for name in VARIABLES if name in os.environ},
    )
    if nvml.init_error is None:
        machine = _with_driver(machine, nvml)
    if machine.cards:
        return machine
    if system == "Darwin":
        apple = platform.machine() == "arm64"
        return replace(machine, nvidia_on_bus=0, other_gpu="Apple" if apple else None)
    return _with_system_files(machine, root) if linux else machine


def _with_driver(machine: Machine, nvml: Nvml) -> Machine:
    count = nvml.call("nvmlDeviceGetCount") or 0
    error = nvml.error
    handles = []
    for index in range(count):
        handle = nvml.call("nvmlDeviceGetHandleByIndex", index)
        if handle is None:
            error = nvml.error
        else:
            handles.append(handle)
    visible = _visible(nvml, handles, machine.variables.get("CUDA_VISIBLE_DEVICES"))
    cards = []
    for handle, shown in zip(handles, visible, strict=True):
        capability = nvml.call("nvmlDeviceGetCudaComputeCapability", handle)
        name = _text(nvml.call("nvmlDeviceGetName", handle))
        cards.append(Gpu(name, capability and (capability[0], capability[1]), shown))
    cuda = nvml.call("nvmlSystemGetCudaDriverVersion")
    return replace(
        machine,
        cards=tuple(cards),
        nvml_error=None if cards else error,
        driver=_text(nvml.call("nvmlSystemGetDriverVersion")),
        driver_cuda=(cuda // 1000, cuda % 1000 // 10) if cuda else None,
    )


def _visible(nvml: Nvml, handles: list[object], mask: str | None) -> list[bool]:
    """Whether each card may be visible. One is called hidden only when that is certain."""
    if mask is None or "MIG-" in mask:
        return [True] * len(handles)
    uuids = [_text(nvml.call("nvmlDeviceGetUUID", handle)) for handle in handles]
    if None in uuids and "GPU-" in mask:
        return [True] * len(handles)
    ids = [uuid or str(index) for index, uuid in enumerate(uuids)]
    chosen = visible_cards(mask, ids)
    return [card in chosen for card in ids]


def _with_system_files(machine: Machine, root: Path) -> Machine:
    """What Linux shows without the driver. A container sees its host's bus."""
    devices = _glob(root, "sys/bus/pci/devices/*")
    gpus = [
        (device, _read(device / "vendor"))
        for device in devices
        if _read(device / "class").startswith((_DISPLAY_CLASS, _ACCELERATOR_CLASS))
    ]
    other = next(filter(None, (_other_card(*gpu) for gpu in gpus)), None)
    # WSL shows a virtual adapter whatever the GPU is, and some sandboxes show no bus at all.
    telling = devices and not machine.wsl
    return replace(
        machine,
        nvidia_on_bus=sum(vendor == _NVIDIA for _, vendor in gpus) if telling else None,
        nvidia_module=os.path.exists(root / "proc/driver/nvidia/version"),
        nvidia_nodes=any(_glob(root, pattern) for pattern in _NVIDIA_NODES),
        other_gpu=other,
        other_nodes=other is not None and bool(_glob(root, _OTHER_NODES[other])),
    )


def _other_card(device: Path, vendor: str) -> str | None:
    """The maker of a GPU that is worth training on and is not NVIDIA's."""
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
    return any(mark in cgroups for mark in _CONTAINER_CGROUPS)


def _text(value: str | bytes | None) -> str | None:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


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
