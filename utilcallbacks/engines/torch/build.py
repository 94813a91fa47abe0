"""Describes the installed torch and the GPUs that it can reach.

It only counts devices, which opens no context on them.
"""

import warnings

import torch

from ...records.environment import Build
from ..libraries import cuda_version

_KINDS = ("cuda", "xpu", "mps")


def read() -> Build:
    """Describe the build. What torch would warn of goes into `Build.error`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kind, gpus = _usable()
        target = _target(kind)
        kernels = tuple(torch.cuda.get_arch_list()) if target == "cuda" else ()
    messages = (str(warning.message) for warning in caught)
    return Build(
        "torch",
        str(torch.__version__),
        gpus,
        target=target,
        cuda=cuda_version(torch.version.cuda) if target == "cuda" else None,
        kernels=kernels,
        error=next((text for text in messages if "initialization" in text), None),
    )


def _usable() -> tuple[str | None, int]:
    """Return the type of device that works, and how many there are.

    Availability is checked first, because a count alone can come from NVML.
    """
    accelerator = getattr(torch, "accelerator", None)  # since torch 2.6
    if accelerator is not None and accelerator.is_available():
        return accelerator.current_accelerator().type, max(1, accelerator.device_count())
    for kind in _KINDS:
        module = getattr(torch, kind, None)
        if hasattr(module, "is_available") and getattr(torch, kind).is_available():
            return kind, max(1, getattr(torch, kind).device_count())
    return None, 0


def _target(usable: str | None) -> str | None:
    """Name the kind of GPU that this build is for, whether or not one is usable."""
    if usable not in (None, "cuda"):
        return usable
    if getattr(torch.version, "hip", None):  # ROCm calls its devices "cuda" too
        return "rocm"
    if usable or torch.version.cuda:
        return "cuda"
    if getattr(torch.version, "xpu", None):
        return "xpu"
    return "mps" if torch.backends.mps.is_built() else None
