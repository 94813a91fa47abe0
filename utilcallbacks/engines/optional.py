"""Imports the private modules that some versions of a framework lack."""

import importlib
from typing import Any


def optional_module(name: str) -> Any:
    """Import and return the module, or return None if there is no such module."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None
