"""Imports a framework, or says how to install it."""

import importlib
from types import ModuleType


def installed(names: tuple[str, ...], adapter: str, extra: str) -> list[ModuleType]:
    """Imports those of `names` that are there. With none, the error says how to install one."""
    modules = []
    errors = []
    for name in names:
        try:
            modules.append(importlib.import_module(name))
        except ImportError as error:
            errors.append(error)
    if modules:
        return modules
    raise type(errors[0])(
        f"utilcallbacks.{adapter} could not import {names[0]} ({errors[0]}). "
        f'Install it, or in a clone of utilcallbacks run: pip install ".[{extra}]"',
        name=errors[0].name,
    ) from errors[0]
