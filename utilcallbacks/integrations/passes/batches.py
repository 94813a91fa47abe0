"""The stand-ins for a loader and its iterator, through which a hand-written loop is followed."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from typing_extensions import override

from ...runtime.finalizers import when_dropped

if TYPE_CHECKING:
    from .loop import PassLoop

_Batch = TypeVar("_Batch")


class _Monitor(Protocol):
    """What `Batches` needs of its `GPUMonitor`."""

    def _watching_loop(self) -> "PassLoop | None": ...


class _Watcher(Protocol):
    """What fetches the batches of a pass, and hears when the loop has left it."""

    def next(self, current: Any, batches: Iterator[Any], /) -> Any: ...
    def leave(self, current: Any, /) -> None: ...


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

    __slots__ = ("__dict__", "__weakref__", "_for_next", "_monitor", "_validation")

    def __init__(self, monitor: _Monitor, loader: Iterable[_Batch], validation: bool) -> None:
        self._monitor = monitor
        self._target = loader
        self._validation = validation
        self._for_next: Iterator[_Batch] | None = None

    def __iter__(self) -> Iterator[_Batch]:
        return self._start(is_iterator=False)

    def __next__(self) -> _Batch:
        """Serves a loader that is itself an iterator, such as an endless generator."""
        if self._for_next is None:
            self._for_next = self._start(is_iterator=hasattr(type(self._target), "__next__"))
        return next(self._for_next)

    def __getitem__(self, index: Any) -> Any:
        return self._target[index]

    def __contains__(self, item: object) -> bool:
        return item in self._target

    def __reversed__(self) -> Iterator[_Batch]:
        return iter(Batches(self._monitor, reversed(self._target), self._validation))

    def __reduce__(self) -> tuple[Any, ...]:
        return Batches, (self._monitor, self._target, self._validation)

    def _start(self, is_iterator: bool) -> Iterator[_Batch]:
        start: Callable[[Any], Iterator[_Batch]] = (
            (lambda batches: batches) if is_iterator else iter
        )
        if loop := self._monitor._watching_loop():
            return WatchedIterator(loop, *loop.new_pass(self._target, self._validation, start))
        return start(self._target)


class WatchedIterator(_StandIn, Iterator[Any]):
    """Stands in for a loader's iterator. Python drops it at `break`, and so the monitor hears."""

    __slots__ = ("__dict__", "__weakref__", "_finalizer", "_loop", "_pass")

    def __init__(self, loop: _Watcher, current: object, batches: Iterator[Any]) -> None:
        self._loop = loop
        self._pass = current
        self._target = batches
        self._finalizer = when_dropped(self, partial(_leave, loop, current, self._target))

    @property  # type: ignore[misc]
    @override
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._target)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self._target]),)  # a copy is the loader's own iterator

    @override
    def __next__(self) -> Any:
        return self._loop.next(self._pass, self._target)


def _leave(loop: _Watcher, current: object, batches: Iterator[Any]) -> None:
    """Tells the loop that its iterator was dropped.

    `batches` is an argument so that an interrupt's traceback keeps it. Otherwise the interrupt
    would be raised in its `__del__`, and lost.
    """
    loop.leave(current)
