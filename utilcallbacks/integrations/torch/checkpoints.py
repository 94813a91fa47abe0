"""Times torch's calls that write a checkpoint. Other libraries' show in the stack samples."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ...monitor.run_monitor import RunMonitor
from . import private

# None is replaced where it is defined, since pickle looks a function up there.
_MODULES_WITH_SAVE = ("torch", "torch.jit", "torch.distributed.checkpoint")


class Checkpoints:
    """Times the calls that save, in a step or between epochs, while `is_watched()`."""

    def __init__(self, run: RunMonitor, is_watched: Callable[[], bool]) -> None:
        self._run = run
        self._is_watched = is_watched
        self._saving = False

    def attach(self) -> None:
        patches = self._run.patches()
        public = [(module, "save", f"{module}.save") for module in _MODULES_WITH_SAVE]
        inner = [(module, name, "torch.save") for module, name in private.SAVE_INTERNALS]
        for module_name, name, known_as in public + inner:
            module = sys.modules.get(module_name)
            if callable(getattr(module, name, None)):
                patches.wrap(module, name, partial(self._save, known_as))

    def _save(self, name: str, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._saving or not self._is_watched():
            return save(*args, **kwargs)
        phase = self._run.phase("checkpoint", name=name, code=sys._getframe())
        self._saving = True
        try:
            with phase:
                return save(*args, **kwargs)
        finally:
            self._saving = False
