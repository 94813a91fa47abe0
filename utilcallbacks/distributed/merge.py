"""Moved."""

from .ranks import rank_rows

__all__ = ["rank_rows"]
