"""Lets a wrapped dataset, or its iterator, go into a `tf.function` as the object that it wraps.

TensorFlow would take a stand-in for any Python object: it would trace the function again for each
new one, and never finish unrolling a `for` loop over it.
"""

import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from typing_extensions import override

from ..passes.batches import Batches

_Batch = TypeVar("_Batch")


def can_enter_graph(loader: object) -> bool:
    """Whether it is a `tf.data` or `tf.distribute` dataset, or an iterator over one."""
    kind = type(loader)
    return hasattr(kind, "__tf_tracing_type__") and hasattr(kind, "element_spec")


def _is_tracing() -> bool:
    return bool(sys.modules["tensorflow"].inside_function())


class _EntersGraphs:
    """Tells TensorFlow the type of the wrapped object, in the two ways in which it asks."""

    __slots__ = ()
    _target: Any
    _monitor: Any

    def __tf_tracing_type__(self, context: Any) -> Any:
        return self._for_graph().__tf_tracing_type__(context)

    @property  # type: ignore[misc]
    @override
    def __class__(self) -> type:
        return type(self._for_graph() if _is_tracing() else self)

    def _for_graph(self) -> Any:
        self._monitor._note_data_in_graph()
        return self._target


class GraphBatches(_EntersGraphs, Batches[_Batch]):
    """Stands in for a dataset in Python, and is out of the way while a graph is traced."""

    __slots__ = ()

    @override
    def __iter__(self) -> Iterator[_Batch]:
        batches: Iterator[_Batch] = iter(self._for_graph()) if _is_tracing() else super().__iter__()
        return batches if can_enter_graph(batches) else _GraphIterator(self._monitor, batches)

    @override
    def __next__(self) -> _Batch:
        batch: _Batch = next(self._for_graph()) if _is_tracing() else super().__next__()
        return batch


class _GraphIterator(_EntersGraphs, Iterator[Any]):
    """Does the same for the stand-in of its iterator."""

    def __init__(self, monitor: Any, watched: Any) -> None:
        self._monitor = monitor
        self._watched = watched
        self._target = watched._target

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_target"), name)

    @override
    def __next__(self) -> Any:
        return next(self._for_graph() if _is_tracing() else self._watched)
