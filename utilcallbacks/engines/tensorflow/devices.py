"""TensorFlow's accelerators: which hold a variable, what they are, and their allocators."""

import os
import re
import sys
from typing import Any

import tensorflow as tf

from ...records.placement import Allocator, Device
from ...records.units import MIB
from ..keras_model import Location, stored_value

_DEVICE = re.compile(r"([A-Za-z_]+):(\d+|\*)$")


def label(device: str) -> str | None:
    """The end of a device's full name, as "GPU:0"; None for the CPU, or for no device at all."""
    found = _DEVICE.search(device)
    return found[0].upper() if found and not is_cpu(device) else None


def is_cpu(device: str) -> bool:
    return "CPU" in device.upper().rpartition("/")[2]


def any_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def locate(variable: Any) -> Location | None:
    value = stored_value(variable)
    if value is None:
        return None
    parts = getattr(value, "values", None) or getattr(value, "variables", None) or (value,)
    labels = tuple(filter(None, (label(part.device) for part in parts)))
    # TensorFlow itself keeps these in host memory, and nothing that the user does would move them.
    if not labels and value.dtype in (tf.int32, tf.string):
        return None
    return Location(labels)


class Gpus:
    """The logical devices that a run uses. Make it only once TensorFlow's runtime has started."""

    def __init__(self, labels: tuple[str, ...]) -> None:
        known = _logical_devices()
        self._physical = {name: known[name][0] for name in labels if name in known}
        caps = [known[name][1] if name in known else None for name in labels]
        self._labels = labels
        self._limit = int(sum(filter(None, caps)) * MIB) if caps and all(caps) else None
        self._preallocates = any(map(_preallocates, self._physical.values()))

    def describe(self) -> tuple[Device, ...]:
        return tuple(_describe(name, self._physical.get(name)) for name in self._labels)

    def allocator(self) -> Allocator | None:
        try:
            readings = [tf.config.experimental.get_memory_info(name) for name in self._labels]
        except ValueError:  # this device's allocator keeps no figures
            return None
        if not readings:
            return None
        return Allocator(
            in_use_bytes=sum(reading["current"] for reading in readings),
            peak_bytes=sum(reading["peak"] for reading in readings),
            limit_bytes=self._limit,
            preallocates=self._preallocates,
        )


def _logical_devices() -> dict[str, tuple[Any, float | None]]:
    """Each label's card and cap in MiB. Labels count through the visible cards and their splits."""
    devices: dict[str, tuple[Any, float | None]] = {}
    for card in tf.config.get_visible_devices():
        kind = card.device_type
        for split in tf.config.get_logical_device_configuration(card) or (None,):
            index = sum(name.startswith(f"{kind}:") for name in devices)
            devices[f"{kind}:{index}"] = (card, split and split.memory_limit)
    return devices


def _describe(name: str, card: Any) -> Device:
    if card is None:
        return Device(name)
    rocm = tf.sysconfig.get_build_info().get("is_rocm_build", False)
    nvidia = card.device_type == "GPU" and not rocm and sys.platform != "darwin"
    return Device(
        name,
        name=tf.config.experimental.get_device_details(card).get("device_name"),
        cuda_ordinal=int(card.name.rpartition(":")[2]) if nvidia else None,
        nvidia=nvidia,
    )


def _preallocates(card: Any) -> bool:
    if card.device_type != "GPU" or os.environ.get("TF_GPU_ALLOCATOR", "").startswith(
        "cuda_malloc"
    ):
        return False
    forced = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH")  # it overrides the setting, either way
    if forced in ("true", "false"):
        return forced == "false"
    return not tf.config.experimental.get_memory_growth(card)
