"""Moved."""

LIBRARY_NOT_FOUND = 12
