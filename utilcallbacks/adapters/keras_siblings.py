"""Times the other callbacks of a Keras fit, and keeps its progress bar whole."""

import contextlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..lifecycle.fit import Fit
from ..lifecycle.monitor import Monitor
from ..probes.keras_model.tree import is_a
from ..records.base import Mode
from ..records.timing import PhaseKind

_HOOKS = (
    "on_train_begin", "on_train_end", "on_epoch_begin", "on_epoch_end", "on_batch_begin",
    "on_batch_end", "on_train_batch_begin", "on_train_batch_end", "on_test_begin", "on_test_end",
    "on_test_batch_begin", "on_test_batch_end",
)  # fmt: skip
_SAVERS = ("ModelCheckpoint", "BackupAndRestore", "OrbaxCheckpoint")
_LOGGERS = ("TensorBoard", "CSVLogger", "ProgbarLogger", "RemoteMonitor")
_LOGGER_NAME = re.compile(r"(?i)logger$|^(wandb|mlflow|neptune|comet)")


def watch_siblings(fit: Fit, callbacks: list[Any]) -> None:
    """Only hooks that a callback has of its own are wrapped, so async dispatch stays as it is."""
    for callback in callbacks:
        if isinstance(callback, Monitor) or not hasattr(callback, "__dict__"):
            continue
        if is_a(callback, "ProgbarLogger"):
            _ProgressBar(fit, callback)
        for name in _HOOKS:
            hook = getattr(callback, name, None)
            if hook is None or getattr(hook, "__qualname__", "").startswith("Callback."):
                continue
            mode: Mode = "validation" if name.startswith("on_test_batch") else "train"
            title, site = f"{type(callback).__name__}.{name}", fit.sources.definition(hook)
            timed = fit.timed(_kind(callback), mode, title, site)
            fit.patches.wrap(callback, name, partial(fit.ending, timed.around))


def _kind(callback: object) -> PhaseKind:
    if is_a(callback, *_SAVERS):
        return "checkpoint"
    logs = is_a(callback, *_LOGGERS) or _LOGGER_NAME.search(type(callback).__name__)
    return "logging" if logs else "callback"


class _ProgressBar:
    """Keras draws it from another thread, and leaves its line open until the epoch ends."""

    def __init__(self, fit: Fit, callback: Any) -> None:
        self._callback, self._open, self._lock = callback, False, threading.RLock()
        fit.patches.wrap(callback, "on_train_batch_end", self._draw)
        fit.patches.wrap(callback, "on_epoch_end", self._finish)
        fit.journal.console.make_room = self._on_a_new_line

    def _draw(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        with self._lock:
            original(*args, **kwargs)
            self._open = self._callback.verbose == 1

    def _finish(self, original: Callable[..., Any], epoch: int, logs: Any = None) -> None:
        """The monitor's own line has its metrics."""
        ours = ("gpu/", "host/")
        with self._lock:
            original(epoch, logs and {k: v for k, v in logs.items() if not k.startswith(ours)})
            self._open = False

    @contextlib.contextmanager
    def _on_a_new_line(self) -> Iterator[None]:
        with self._lock:
            if self._open:
                self._open = False
                print(file=sys.stdout, flush=True)
            yield
