"""Brings the report back from a spawned fit. Lightning returns none of a callback's state."""

import atexit
import os
import pickle
import secrets
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...runtime.finalizers import when_dropped
from ...runtime.interrupts import suppress

if TYPE_CHECKING:
    from ...reports.report import RunReport


# The owner of each file that may yet be made, and what discards the file with its `ReportFile`.
_FINALIZERS: dict[str, tuple[int, object]] = {}


class ReportFile:
    """A temporary file in which a spawned fit leaves its report for the parent process.

    Its name cannot be guessed. The parent deletes it at its next fit, or when this object goes.
    """

    def __init__(self, owner: int | None = None, name: str | None = None) -> None:
        if owner is None or name is None or owner == os.getpid():  # a copy here is on its own
            owner = os.getpid()
            name = f"utilcallbacks-{secrets.token_hex(16)}.report"
            _FINALIZERS[name] = owner, when_dropped(self, partial(_finalize, name))
        self._owner = owner
        self._name = name
        self._content = b""
        self._report: RunReport | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ReportFile, (self._owner, self._name)

    def is_needed(self, trainer: Any) -> bool:
        """Whether this is the process whose results Lightning gives to the parent."""
        return is_spawned(trainer) and trainer.local_rank == 0 and os.getpid() != self._owner

    def write(self, report: "RunReport") -> None:
        with tempfile.NamedTemporaryFile(prefix="utilcallbacks-", delete=False) as file:
            pickle.dump(report, file)
        os.replace(file.name, _path(self._name))

    def read(self) -> "RunReport | None":
        """Returns the latest report that was written, if this is the parent and there is one.

        Once read, it is the same object each time, and outlasts a clean-up of the temporary folder.
        """
        if os.getpid() != self._owner:
            return None
        with suppress(OSError), _path(self._name).open("rb") as file:
            is_ours = not hasattr(os, "getuid") or os.fstat(file.fileno()).st_uid == os.getuid()
            if is_ours and (content := file.read()) != self._content:
                self._report = pickle.loads(content)
                self._content = content
        return self._report

    def discard(self) -> None:
        """Forgets the report, and deletes its file."""
        self._content = b""
        self._report = None
        _discard(self._owner, self._name)


def _path(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _discard(owner: int, name: str) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            _path(name).unlink()


def _finalize(name: str) -> None:
    if found := _FINALIZERS.pop(name, None):
        _discard(found[0], name)


@atexit.register
def _finalize_all() -> None:
    for name in list(_FINALIZERS):
        _finalize(name)


def is_spawned(trainer: Any) -> bool:
    """Whether the Trainer's strategy runs the fit in new processes, as `ddp_spawn` does."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")
