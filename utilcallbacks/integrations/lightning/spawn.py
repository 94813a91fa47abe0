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
from ...runtime.interrupts import from_signal_handler, suppress

if TYPE_CHECKING:
    from ...monitor.run_monitor import RunMonitor
    from ...reports.report import RunReport


# The owner of each file that may yet be made, and what discards the file with its `Handover`.
_FINALIZERS: dict[str, tuple[int, object]] = {}


class Handover:
    """A temporary file with a name that cannot be guessed, made only by a spawned fit."""

    def __init__(self, owner: int | None = None, name: str | None = None) -> None:
        if owner is None or name is None or owner == os.getpid():  # a copy here is on its own
            owner = os.getpid()
            name = f"utilcallbacks-{secrets.token_hex(16)}.report"
            _FINALIZERS[name] = owner, when_dropped(self, partial(_finalize, name))
        self._owner = owner
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return Handover, (self._owner, self._name)

    def is_needed(self, trainer: Any) -> bool:
        """Whether this is the process whose results Lightning gives to the parent."""
        return _is_spawned(trainer) and trainer.local_rank == 0 and os.getpid() != self._owner

    def send(self, report: "RunReport") -> None:
        with tempfile.NamedTemporaryFile(prefix="utilcallbacks-", delete=False) as file:
            pickle.dump(report, file)
        os.replace(file.name, _path(self._name))

    def receive(self) -> "RunReport | None":
        """The report that was sent since the last call, if any."""
        if os.getpid() != self._owner:
            return None
        try:
            with _path(self._name).open("rb") as file:
                ours = not hasattr(os, "getuid") or os.fstat(file.fileno()).st_uid == os.getuid()
                report: RunReport | None = pickle.load(file) if ours else None
        except OSError as error:
            if from_signal_handler(error):
                raise
            return None
        _discard(self._owner, self._name)
        return report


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


def end_on_errors(fit: "RunMonitor", trainer: Any) -> None:
    """In a spawned process Lightning calls no `on_exception`: it leaves that to the parent."""
    if _is_spawned(trainer):
        for name in ("on_advance_start", "advance", "on_advance_end"):
            if hasattr(trainer.fit_loop, name):
                fit.patches.wrap(trainer.fit_loop, name, fit.ending)


def _is_spawned(trainer: Any) -> bool:
    return hasattr(trainer.strategy.launcher, "get_extra_results")
