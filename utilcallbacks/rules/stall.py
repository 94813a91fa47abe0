"""Moved."""

from .stalled import stall_finding

__all__ = ["stall_finding"]
