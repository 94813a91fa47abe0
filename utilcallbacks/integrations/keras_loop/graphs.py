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
    return hasattr(type(loader), "__tf_tracing_type__")


def _is_tracing() -> bool:
    return bool(sys.modules["tensorflow"].inside_function())


class _EntersGraphs:
    """Tells TensorFlow the type of the wrapped object, in the two ways in which it asks."""

    __slots__ = ()
    _target: Any

    def __tf_tracing_type__(self, context: Any) -> Any:
        return self._target.__tf_tracing_type__(context)

    @property  # type: ignore[misc]
    @override
    def __class__(self) -> type:
        return type(self._target if _is_tracing() else self)


class GraphBatches(_EntersGraphs, Batches[_Batch]):
    """Stands in for a dataset in Python, and is out of the way while a graph is traced."""

    __slots__ = ()

    @override
    def __iter__(self) -> Iterator[_Batch]:
        if _is_tracing():
            return iter(self._target)
        batches = super().__iter__()
        return batches if can_enter_graph(batches) else _GraphIterator(batches)

    @override
    def __next__(self) -> _Batch:
        batch: _Batch = next(self._target) if _is_tracing() else super().__next__()
        return batch


class _GraphIterator(_EntersGraphs, Iterator[Any]):
    """Does the same for the stand-in of its iterator."""

    def __init__(self, watched: Any) -> None:
        self._watched = watched
        self._target = watched._target

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_target"), name)

    @override
    def __next__(self) -> Any:
        return next(self._target if _is_tracing() else self._watched)
