"""Checks for the CUDA libraries that TensorFlow and JAX load at run time."""

import ctypes
import glob
import os
import re
import sys
from collections.abc import Iterable

from ..runtime.interrupts import suppress


def missing(names: Iterable[str]) -> tuple[str, ...]:
    """Return the Linux libraries that are neither in NVIDIA's wheels nor on the loader's path."""
    if sys.platform != "linux":
        return ()
    return tuple(name for name in names if not _in_wheel(name) and not _can_load(name))


def cuda_version(text: object) -> tuple[int, int] | None:
    """Parse "12.5.1" or "12" into a major and a minor number. Anything else gives None."""
    found = re.match(r"(\d{1,2})(?:\.(\d+)|$)", str(text))
    return (int(found[1]), int(found[2] or 0)) if found else None


def _in_wheel(name: str) -> bool:
    folders = (glob.escape(str(folder)) for folder in sys.path)
    return any(glob.glob(os.path.join(folder, "nvidia", "*", "lib", name)) for folder in folders)


def _can_load(name: str) -> bool:
    with suppress(OSError):
        ctypes.CDLL(name)  # loading one opens no CUDA context
        return True
    return False
