"""The backend under the name that the command line imports."""

from .vendors import open_backend as Nvml

__all__ = ["Nvml"]
