"""torch's calls that write a checkpoint. Other libraries' show in the stack samples."""

import sys
from collections.abc import Iterator
from typing import Any

from . import private

# None is replaced where it is defined, since pickle looks a function up there.
_SAVERS = ("torch", "torch.jit", "torch.distributed.checkpoint")


def savers() -> Iterator[tuple[Any, str, str]]:
    """Each one's module, its name there, and the name that the user knows it by."""
    public = [(module, "save", f"{module}.save") for module in _SAVERS]
    inner = [(module, name, "torch.save") for module, name in private.SAVE_INTERNALS]
    for module_name, name, known_as in public + inner:
        module = sys.modules.get(module_name)
        if callable(getattr(module, name, None)):
            yield module, name, known_as
