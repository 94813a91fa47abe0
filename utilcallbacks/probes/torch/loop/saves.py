"""The calls that write a checkpoint."""

import sys
from collections.abc import Iterator
from typing import Any

from . import private

_SAVERS = (
    ("torch", "save"),
    ("torch.jit", "save"),
    ("torch.distributed.checkpoint", "save"),
    ("safetensors.torch", "save_file"),
    ("safetensors.torch", "serialize_file"),  # what a `save_file` that was imported by name calls
)


def savers() -> Iterator[tuple[Any, str, str]]:
    """Each one's module, its name there, and the name that the user knows it by."""
    for module_name, name in (*_SAVERS, *private.SAVE_INTERNALS):
        module = sys.modules.get(module_name)
        if callable(getattr(module, name, None)):
            known = {"torch.serialization": "torch.save", "safetensors.torch": "safetensors"}
            yield module, name, known.get(module_name, f"{module_name}.{name}")
