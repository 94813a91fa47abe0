"""Matches a framework's device to one of NVML's GPUs, whose index is not CUDA's ordinal."""

import ctypes
import os
import sys
import uuid
from typing import Any

from ...records.placement import Device
from .nvml import Nvml
from .visibility import visible_gpus

_MAX_GPUS = 256


def find_gpu(nvml: Nvml, device: Device) -> tuple[Any, bool]:
    """NVML's handle for the device, or None, and whether the match is only a guess."""
    identity = device.uuid or _ask_libcuda(device.cuda_ordinal)
    if identity:
        for prefix in ("GPU-", "MIG-"):
            if (handle := nvml.call("nvmlDeviceGetHandleByUUID", prefix + identity)) is not None:
                return handle, False
    if device.pci_bus_id:
        handle = nvml.call("nvmlDeviceGetHandleByPciBusId", device.pci_bus_id)
        if handle is not None:
            return handle, False
    return _from_environment(nvml, device.cuda_ordinal, identity)


def _ask_libcuda(ordinal: int | None) -> str | None:
    """The UUID of a CUDA ordinal, from the CUDA that the framework started. Opens no context."""
    if ordinal is None:
        return None
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    except (OSError, AttributeError):
        return None
    device = ctypes.c_int()
    raw = ctypes.create_string_buffer(16)
    if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(raw, device):
        return None
    return str(uuid.UUID(bytes=raw.raw))


def _from_environment(nvml: Nvml, ordinal: int | None, identity: str | None) -> tuple[Any, bool]:
    """As `find_gpu`, by going through NVML's list and, failing that, `CUDA_VISIBLE_DEVICES`."""
    count = nvml.call("nvmlDeviceGetCount") or 0
    handles = [
        nvml.call("nvmlDeviceGetHandleByIndex", index) for index in range(min(count, _MAX_GPUS))
    ]
    uuids = [
        (handle is not None and nvml.call("nvmlDeviceGetUUID", handle)) or f"GPU-unknown-{index}"
        for index, handle in enumerate(handles)
    ]
    by_uuid = dict(zip(uuids, handles, strict=True))
    if identity and not any("unknown" in name for name in by_uuid):
        return by_uuid.get(f"GPU-{identity}"), False  # a GPU that NVML lacks is none of the others
    visible = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"), uuids)
    if ordinal is None or ordinal >= len(visible):
        return None, False
    if visible[ordinal] not in by_uuid:  # a MIG slice
        return nvml.call("nvmlDeviceGetHandleByUUID", visible[ordinal]), False
    return by_uuid[visible[ordinal]], count > 1
