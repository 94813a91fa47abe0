"""Describes the installed JAX and the GPUs that it can reach.

JAX lists devices only from its backends, which are running once a model has weights. Before that,
`read` starts them. They take their memory pool at the first array, and none is made here.
"""

import importlib.metadata
import importlib.util
import os
import pkgutil
import re

import jax
import jax.extend.backend

from ...records.environment import Build
from ...runtime.interrupts import from_signal_handler
from ..libraries import missing
from . import devices

_TARGETS = {"cuda": "cuda", "rocm": "rocm", "metal": "mps", "mps": "mps", "oneapi": "xpu"}
_MIN_CAPABILITY = {12: "compute_52", 13: "compute_75"}  # by the plug-in's CUDA version


def read() -> Build:
    """Describe the build, which is jaxlib and its plug-ins."""
    plugins = " ".join(_plugins()).lower()
    target = next((target for name, target in _TARGETS.items() if name in plugins), None)
    gpus, error = _count_gpus(target)
    cuda = max(map(int, re.findall(r"cuda(\d+)", plugins)), default=None)
    needed = [f"libcudart.so.{cuda}", f"libcublas.so.{cuda}", "libcudnn.so.9"]
    platforms = jax.config.jax_platforms
    from_variable = _only_cpu(platforms) and os.environ.get("JAX_PLATFORMS") == platforms
    return Build(
        "jax",
        str(jax.__version__),
        gpus,
        target=target or ("plug-in" if gpus else None),
        cuda=(cuda, 0) if cuda else None,
        kernels=(_MIN_CAPABILITY[cuda],) if cuda in _MIN_CAPABILITY and not gpus else (),
        missing_libraries=missing(needed) if cuda and not gpus else (),
        hidden_by=f"JAX_PLATFORMS={platforms}" if from_variable else None,
        pinned_by=_pinned_by(gpus),
        error=error,
    )


def _plugins() -> list[str]:
    """List the plug-ins by name, in the two ways that JAX finds them, without importing any."""
    names = [point.value for point in importlib.metadata.entry_points(group="jax_plugins")]
    package = importlib.util.find_spec("jax_plugins")
    folders = package.submodule_search_locations if package else None
    return names + [module.name for module in pkgutil.iter_modules(folders or [])]


def _count_gpus(target: str | None) -> tuple[int, str | None]:
    """Count the GPUs of every backend, not only the default one, or say why there are none."""
    try:
        backends = jax.extend.backend.backends()
        gpus = sum(devices.is_accelerator(d) for b in backends.values() for d in b.local_devices())
        if not gpus and target in ("cuda", "rocm"):
            gpus = len(jax.local_devices(backend=target))  # raises with the plug-in's reason
    except RuntimeError as error:
        if from_signal_handler(error):
            raise
        return 0, str(error)
    return gpus, None


def _only_cpu(platforms: str | None) -> bool:
    return (platforms or "").strip().lower() == "cpu"


def _pinned_by(gpus: int) -> str | None:
    """Name the setting that keeps JAX on the CPU, if there is one."""
    if _only_cpu(jax.config.jax_platforms):
        return 'jax_platforms="cpu"'
    device = jax.config.jax_default_device
    if getattr(device, "platform", device) == "cpu":
        return "jax_default_device"
    if gpus and jax.default_backend() == "cpu":
        return "jax_platform_name or the order of jax_platforms"
    return None
