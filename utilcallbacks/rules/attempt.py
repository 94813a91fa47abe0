"""Moved."""

from .core.parts import ALL_RULES, Attempt, directly

__all__ = ["ALL_RULES", "Attempt", "directly"]
