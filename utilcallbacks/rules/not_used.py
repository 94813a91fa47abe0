"""Moved."""

from .gpu_not_used import explain

__all__ = ["explain"]
