"""Times the other callbacks of a Keras fit, and keeps its progress bar and its CSV file whole."""

import contextlib
import inspect
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from ...engines.keras_model.tree import is_a
from ...monitor.base import MonitorBase
from ...monitor.run_monitor import RunMonitor
from ...records.base import Mode
from ...records.timing import PhaseKind
from ...runtime.attributes import has, stored
from ...runtime.guard import Part
from ...runtime.patches import Patches, function_behind
from .csv import adopt_header, drop_columns, first_rows_held

_HOOKS = (
    "on_train_begin",
    "on_train_end",
    "on_epoch_begin",
    "on_epoch_end",
    "on_batch_begin",
    "on_batch_end",
    "on_train_batch_begin",
    "on_train_batch_end",
    "on_test_begin",
    "on_test_end",
    "on_test_batch_begin",
    "on_test_batch_end",
    "on_predict_batch_begin",
    "on_predict_batch_end",
)
_BAR_HOOKS = {
    "fit": ("on_train_batch_end", "on_epoch_end"),
    "evaluate": ("on_test_batch_end", "on_test_end"),
    "predict": ("on_predict_batch_end", "on_predict_end"),
}
_SAVERS = ("ModelCheckpoint", "BackupAndRestore", "OrbaxCheckpoint")
_LOGGERS = ("TensorBoard", "CSVLogger", "ProgbarLogger", "RemoteMonitor")
_LOGGER_NAME = re.compile(r"(?i)logger$|^(wandb|mlflow|neptune|comet)")


def time_callbacks(
    run: RunMonitor, callbacks: list[Any], call_hook: Callable[..., Any], our_keys: Collection[str]
) -> None:
    """Wraps each callback's own hooks, and no others, so that async dispatch stays as it is.

    `call_hook` runs around each hook. `our_keys` fills with the keys that the monitor adds to logs.
    """
    patches = run.patches()
    step_patches = run.step_patches()
    for callback in callbacks:
        if isinstance(callback, MonitorBase) or not has(callback, "__dict__"):
            continue
        if is_a(callback, "ProgbarLogger"):
            _ProgressBar(callback, our_keys).attach(run, patches)
        if is_a(callback, "CSVLogger"):
            patches.wrap(callback, "on_epoch_end", partial(_write_csv_row, run, callback, our_keys))
        for name in filter(partial(_has_own_hook, callback), _HOOKS):
            validates = name.startswith("on_test_batch") and run.task == "fit"
            mode: Mode = "validation" if validates else "train"
            title = f"{type(callback).__name__}.{name}"
            kind = _kind(callback)
            hook = getattr(callback, name)
            if "_batch_" in name and not validates:
                step_patches.wrap(callback, name, run.step_phase(kind, title, hook).around)
            else:
                patches.wrap(callback, name, run.phase(kind, mode, title, code=hook).around)
            patches.wrap(callback, name, call_hook)


def _has_own_hook(callback: object, name: str) -> bool:
    """Whether it overrides a hook. One from a property or `__getattr__` may vary, and is left."""
    hook = inspect.getattr_static(callback, name, None)
    function = function_behind(hook)
    return callable(hook) and not (function and function.__qualname__.startswith("Callback."))


def _kind(callback: object) -> PhaseKind:
    if is_a(callback, *_SAVERS):
        return "checkpoint"
    logs = is_a(callback, *_LOGGERS) or _LOGGER_NAME.search(type(callback).__name__)
    return "logging" if logs else "callback"


def _write_csv_row(
    run: RunMonitor,
    logger: Any,
    our_keys: Collection[str],
    original: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs a `CSVLogger`'s `on_epoch_end`. Its first call settles the columns.

    Under an existing header that cannot be matched, the rows are those of a fit with no monitor.
    """
    logs = _logs_among(args, kwargs)
    if stored(logger, "writer") is not None:
        return original(*args, **kwargs)
    if stored(logger, "append_header", True):
        if not our_keys:
            return original(*args, **kwargs)
        with first_rows_held(logger) as held:
            result = original(*args, **kwargs)
            unwanted = {f"val_{key}" for key in our_keys}
            run.attempt(Part.CSV_HEADER, drop_columns, logger, held, unwanted)
        return result
    with _hidden(logs, our_keys):
        if not run.attempt(Part.CSV_HEADER, adopt_header, logger, list(logs), bool(our_keys)):
            return original(*args, **kwargs)  # the first row settles the logger's columns
        if lost := sorted(logs.keys() - logger.keys):
            note = f"CSVLogger's file has no column for {', '.join(lost)}. Start a new file for it."
            run.warn(note)
    return original(*args, **kwargs)


def _logs_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The `logs` among the arguments of `on_epoch_end`."""
    return (args[1] if len(args) > 1 else kwargs.get("logs")) or {}


@contextlib.contextmanager
def _hidden(logs: dict[str, Any], keys: Collection[str]) -> Iterator[None]:
    """Takes `keys` out for a while. In place, since what a callback adds is for those after it."""
    taken = {key: logs.pop(key) for key in list(logs) if key in keys}
    try:
        yield
    finally:
        logs.update(taken)


class _ProgressBar:
    """Keeps our lines and metrics out of Keras's progress bar.

    Keras draws it from another thread, and leaves its line open until the epoch ends.
    """

    def __init__(self, callback: Any, our_keys: Collection[str]) -> None:
        self._callback = callback
        self._our_keys = our_keys
        self._open = False
        self._stays_open = False
        self._lock = threading.RLock()  # its holder owns the terminal's last line

    def attach(self, run: RunMonitor, patches: Patches) -> None:
        self._stays_open = stored(self._callback, "verbose") == 1
        draw, finish = _BAR_HOOKS[run.task]
        patches.wrap(self._callback, draw, self._draw)
        patches.wrap(self._callback, finish, self._finish)
        run.log_within(self._on_a_new_line)

    def _draw(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            result = original(*args, **kwargs)
            self._open = self._stays_open
        return result

    def _finish(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Ends the bar without the monitor's metrics, which have a line of their own."""
        with self._lock, _hidden(_logs_among(args, kwargs), self._our_keys):
            result = original(*args, **kwargs)
            self._open = False
        return result

    @contextlib.contextmanager
    def _on_a_new_line(self) -> Iterator[None]:
        with self._lock:
            if self._open:
                self._open = False
                print(file=sys.stdout, flush=True)
            yield
