"""Moved."""

from .diagnose.verdict import has_unjudged_cpu_work

__all__ = ["has_unjudged_cpu_work"]
