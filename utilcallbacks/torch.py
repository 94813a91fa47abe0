"""The monitor for a hand-written PyTorch loop."""

import os
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .integrations.extras import installed
from .monitor.base import MonitorBase
from .monitor.options import OptionArguments
from .outputs.console import Console
from .runtime.finalizers import delays_interrupts, raise_held, when_dropped

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from .integrations.torch.loop import HandLoop, Pass

installed(("torch",), "torch", "torch")

__all__ = ["GPUMonitor"]

_Batch = TypeVar("_Batch")


class GPUMonitor(MonitorBase):
    """Says in the log whether training runs on the GPU, how busy that is, and what holds it back.

    Example:
        with GPUMonitor(model, optimizer) as monitor:
            for _ in range(epochs):
                for batch in monitor.epoch(train_loader):
                    ...
                for batch in monitor.validation(validation_loader):
                    ...
        print(monitor.report.verdict.summary)

    Each `with` block is one fit. The weights are first looked at when a loader is iterated.

    Args:
        model: a module, or a list or dict of them.
        optimizer: an optimizer, a list or dict of them, or None.
        output_dir: each fit adds a JSONL record under it. By default no file is written.
        ignore: finding codes to drop.
        fail_on: finding codes, or "warning" for all, that raise `utilcallbacks.FindingError`.
        metrics: "all" adds power, percentiles and more to `report.epochs`.
        trace_ops: whether to look at op placement on a few steps.
        sample_interval: seconds between hardware readings.
        report_interval: seconds between interim lines in a long epoch.
        stall_timeout: seconds without a finished step before `stalled`. None derives it.
        verbose: False keeps warnings only.
    """

    def __init__(
        self, model: Any, optimizer: Any = None, **options: "Unpack[OptionArguments]"
    ) -> None:
        from .integrations.torch.subjects import Subjects

        self._set_up(options)
        self._subjects = Subjects(model, optimizer)
        self._entered_by: tuple[int, int] | None = None  # the process and the thread
        self._follower: HandLoop | None = None  # unlike `_loop`, it lasts until the block ends
        self._awaits_start = self._has_said_unwatched = False

    def __enter__(self) -> "Self":
        if self._entered_by:
            raise RuntimeError("This GPUMonitor is already in a `with` block.")
        self._prepare("integrations.torch.loop", "engines.torch.engine")
        self._entered_by = _caller()
        self._awaits_start = True
        self._report = None
        return self

    @delays_interrupts  # a `break` out of the last loop leads straight here
    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self._awaits_start:  # no loader was iterated, perhaps for lack of memory
                self._start(failed=error is not None)
            self._close(error)
        except BaseException as interruption:
            self._close(interruption)
            raise
        finally:
            self._entered_by = self._follower = None
            raise_held()

    def __getstate__(self) -> dict[str, Any]:
        idle = {"_entered_by": None, "_follower": None, "_awaits_start": False}
        return super().__getstate__() | idle

    def epoch(self, loader: Iterable[_Batch]) -> "Batches[_Batch]":
        """The loader's batches, unchanged. Each pass over them is an epoch, and each batch a step.

        A pass under `torch.no_grad()`, or over another loader in eval mode, counts as validation.
        """
        return Batches(self, loader, validation=False)

    def validation(self, loader: Iterable[_Batch]) -> "Batches[_Batch]":
        """The loader's batches, unchanged, as validation: between epochs, or within one."""
        return Batches(self, loader, validation=True)

    def _close(self, error: BaseException | None) -> None:
        """It may run twice. Without an `error`, it may raise `FindingError`."""
        if self._follower:
            self._follower.close(failed=error is not None)
        self._subjects.release()
        if self._fit:
            self._fit.finish(error)

    def _follow(self) -> "HandLoop | None":
        """May raise `FindingError`."""
        if self._entered_by != _caller():
            if not self._has_said_unwatched:
                self._has_said_unwatched = True
                Console().say(
                    "a loader is iterated outside the monitor's `with` block, or on another "
                    "thread, so its steps are not seen"
                )
            return None
        if self._awaits_start:
            self._start()
        return self._follower

    def _start(self, failed: bool = False) -> None:
        from .engines.torch.engine import TorchEngine
        from .integrations.torch.loop import HandLoop

        self._awaits_start = False
        models = self._subjects.models
        optimizers = self._subjects.optimizers
        engine = partial(TorchEngine, [self._subjects.as_one()], optimizers)
        if (fit := self._begin("loop", models, engine)) and not failed:
            self._follower = HandLoop(fit, self._subjects)
            fit.guard.run("loop timing", self._follower.attach)
            fit.start()


class _StandIn:
    """Has the length and the attributes of the object that it stands in for."""

    __slots__ = ("_target",)
    _target: Any

    def __len__(self) -> int:
        return len(self._target)

    def __bool__(self) -> bool:
        return bool(self._target)

    def __getattr__(self, name: str) -> Any:
        # Special names are asked for by `copy` and `pickle`, also before the slots are filled.
        if name.startswith("__") or hasattr(type(self), name):
            raise AttributeError(name)
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name) or name.startswith("__"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._target, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._target, name)

    def __dir__(self) -> list[str]:
        return dir(self._target)


class Batches(_StandIn, Generic[_Batch]):
    """Stands in for a loader: it has its length, its items and its attributes."""

    __slots__ = ("__dict__", "__weakref__", "_by_hand", "_monitor", "_validation")

    def __init__(self, monitor: GPUMonitor, loader: Iterable[_Batch], validation: bool) -> None:
        self._monitor = monitor
        self._target = loader
        self._validation = validation
        self._by_hand: Iterator[_Batch] | None = None

    def __iter__(self) -> Iterator[_Batch]:
        return self._start(is_iterator=False)

    def __next__(self) -> _Batch:
        """For a loader that is an iterator, such as an endless generator."""
        if self._by_hand is None:
            self._by_hand = self._start(is_iterator=hasattr(type(self._target), "__next__"))
        return next(self._by_hand)

    def __getitem__(self, index: Any) -> Any:
        return self._target[index]

    def __contains__(self, item: object) -> bool:
        return item in self._target

    def __reversed__(self) -> Iterator[_Batch]:
        return iter(Batches(self._monitor, reversed(self._target), self._validation))

    def __reduce__(self) -> tuple[Any, ...]:
        return Batches, (self._monitor, self._target, self._validation)

    def _start(self, is_iterator: bool) -> Iterator[_Batch]:
        if loop := self._monitor._follow():
            from .integrations.torch.loop import Pass

            return _Iterator(loop, Pass(self._target, self._validation, is_iterator))
        batches: Iterator[_Batch] = self._target if is_iterator else iter(self._target)
        return batches


class _Iterator(_StandIn, Iterator[Any]):
    """Python drops it at `break`, which is how the monitor hears of that."""

    __slots__ = ("__dict__", "__weakref__", "_finalizer", "_loop", "_pass")

    def __init__(self, loop: "HandLoop", one: "Pass") -> None:
        self._loop = loop
        self._pass = one
        self._target = loop.iterate(one)
        self._finalizer = when_dropped(self, partial(_leave, loop, one, self._target))

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self._target]),)  # a copy is the loader's own iterator

    def __next__(self) -> Any:
        return self._loop.next(self._pass, self._target)


def _leave(loop: "HandLoop", one: "Pass", batches: Iterator[Any]) -> None:
    """An interrupt's traceback keeps `batches`, or it would be raised in their own `__del__`."""
    loop.leave(one)


def _caller() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
