"""The `with` block of a monitor for a hand-written loop."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from typing_extensions import Self, override

from ...monitor.base import MonitorBase, NewRun
from ...outputs.console import Console
from ...runtime.finalizers import delays_interrupts, raise_held
from .batches import Batches

if TYPE_CHECKING:
    from .loop import PassLoop

_Batch = TypeVar("_Batch")

_entered: list["weakref.ref[BlockMonitor]"] = []  # some may have left their block since


class BlockMonitor(MonitorBase["PassLoop"]):
    """Makes each `with` block one fit, which starts when a wrapped loader is first iterated."""

    _imports: tuple[str, ...]  # the package's modules that `_follow` needs

    @override
    def _set_up(self, log: Any = None, **options: object) -> None:
        super()._set_up(**options)
        if log is not None and not callable(log):
            raise TypeError(f"log must be a function that takes a dict, or None, not {log!r}.")
        self._log: Callable[[dict[str, float]], object] | None = log
        self._entered_by: tuple[int, int] | None = None  # the process and the thread
        # Unlike `_loop` it outlasts the fit, as it may hold a `FindingError` still to be raised.
        self._block_loop: PassLoop | None = None
        self._awaits_start = False
        self._has_logged_unwatched = False

    def __enter__(self) -> Self:
        if self._entered_by:
            raise RuntimeError(f"This {type(self).__name__} is already in a `with` block.")
        self._import_early(*self._imports)
        self._report = None
        self._awaits_start = True
        self._entered_by = _caller()
        _entered[:] = map(weakref.ref, _in_their_blocks())
        _entered.append(weakref.ref(self))
        return self

    @delays_interrupts  # a `break` out of the last loop leads straight here
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if self._awaits_start:  # no loader was iterated, perhaps for lack of memory
                self._start(failed=error is not None)
            self._close(error)
        except BaseException as interruption:
            self._close(interruption)
            raise
        finally:
            self._entered_by = None
            self._block_loop = None
            raise_held()

    @override
    def __getstate__(self) -> dict[str, Any]:
        """A copy has no `log`, which may be a lambda, or hold a tracker's connection."""
        idle = {"_entered_by": None, "_block_loop": None, "_awaits_start": False}
        return super().__getstate__() | idle | {"_log": None}

    def epoch(self, loader: Iterable[_Batch]) -> Batches[_Batch]:
        """Wraps the training data, and yields its batches unchanged.

        Each pass over the result is an epoch, and a step lasts until the next batch is asked for.
        Any iterable works. The result has the loader's `len()` and attributes, so it can be passed
        to `tqdm` or `enumerate`.
        """
        return Batches(self, loader, validation=False)

    def validation(self, loader: Iterable[_Batch]) -> Batches[_Batch]:
        """Wraps the validation data, and yields its batches unchanged.

        A pass over the result is timed as validation. It can come between epochs, or within one.
        """
        return Batches(self, loader, validation=True)

    def _watching_loop(self) -> "PassLoop | None":
        """The loop, if it watches a pass that begins now. May raise `FindingError`."""
        if self._entered_by != _caller():
            if not self._has_logged_unwatched:
                self._has_logged_unwatched = True
                Console().log(
                    "a loader is iterated outside the monitor's `with` block, or on another "
                    "thread, so its steps are not seen"
                )
            return None
        if self._awaits_start:
            self._start()
        return self._block_loop

    def _start(self, failed: bool = False) -> None:
        self._awaits_start = False
        if (loop := self._begin_run(self._follow)) and not failed:
            self._block_loop = loop
            if self._log is not None:
                loop.log_to(self._log)
            loop.start()

    def _follow(self, new_run: NewRun) -> "PassLoop":
        """Makes the loop. It imports the bulk of the package, so it runs under the guard."""
        raise NotImplementedError

    def _release(self) -> None:
        """Lets go of the model, as the block ends."""
        raise NotImplementedError

    def _close(self, error: BaseException | None) -> None:
        """Ends the fit. It may run twice. Without an `error`, it may raise `FindingError`."""
        if self._block_loop:
            self._block_loop.close(failed=error is not None)
        self._release()
        if self._run:
            self._run.finish(error)


def any_block_is_open() -> bool:
    return bool(_in_their_blocks())


def _in_their_blocks() -> list[BlockMonitor]:
    return [monitor for ref in _entered if (monitor := ref()) and monitor._entered_by]


def _caller() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
