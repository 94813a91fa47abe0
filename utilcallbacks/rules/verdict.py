"""Moved."""

from .diagnose.verdict import verdict

__all__ = ["verdict"]
