"""Finds the weights that Accelerate's hooks load for each call. The model has them on `meta`."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from ....runtime.attributes import own_attributes, stored


class Source(NamedTuple):
    """Where a hook loads one tensor from."""

    on_disk: bool
    identity: Hashable  # equal for tied weights, which the hooks untie


class Hook(NamedTuple):
    """The hook that loads a module's tensors."""

    gpu: str | None  # where the module computes; None on the CPU
    tensors: Any  # a mapping that loads a tensor when it is indexed
    prefix: str  # of the module's tensors in that mapping
    loads_submodules: bool

    def for_submodule(self, name: str) -> "Hook | None":
        """The same hook, if it loads that submodule too."""
        return self._replace(prefix=f"{self.prefix}{name}.") if self.loads_submodules else None

    def source_of(self, name: str) -> Source:
        """Look one of the module's tensors up, without loading it."""
        key = self.prefix + name
        in_memory = stored(self.tensors, "state_dict", self.tensors)
        if isinstance(in_memory, dict) and (tensor := dict.get(in_memory, key)) is not None:
            return Source(False, (tensor.data_ptr() or id(tensor), tensor.shape))
        saved = stored(self.tensors, "index", {}).get(key, {})
        return Source(True, (id(self.tensors), saved.get("weight_name", key)))


def hook_of(module: Any) -> Hook | None:
    """Return the module's own hook, if it has one that offloads."""
    outer = vars(module).get("_hf_hook")
    if outer is None:
        return None
    for hook in map(own_attributes, (outer, *stored(outer, "hooks", ()))):
        if hook.get("offload"):
            tensors = hook["weights_map"]
            prefix = ""
            while "prefix" in (view := own_attributes(tensors)):
                prefix = view["prefix"] + prefix
                tensors = view["dataset"]
            gpu = _gpu_label(hook["execution_device"])
            return Hook(gpu, tensors, prefix, hook["place_submodules"])
    return None


def has_device_map(module: Any) -> bool:
    """Whether a device map placed its layers, and not a call such as `cpu_offload`."""
    return "hf_device_map" in vars(module)


def _gpu_label(given: Any) -> str | None:
    device = torch.device("cpu" if given is None else given)
    if device.type in ("cpu", "meta"):
        return None
    if device.index is None:
        current = getattr(getattr(torch, device.type), "current_device", None)
        return f"{device.type}:{current() if current else 0}"
    return str(device)
