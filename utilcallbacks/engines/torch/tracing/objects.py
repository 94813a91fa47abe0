"""Searches the user's objects for tensors and arrays, in bounded time and running no user code."""

import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from ....runtime.attributes import first_items, own_attributes
from .private import dispatches_in_python

_MAX_ITEMS = 1024  # of one container: a model may keep a whole data set in a list
_MAX_BATCH_VALUES = 8192
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})


def is_a(value: object, *classes: Any) -> bool:
    """Like `isinstance`, but without asking a proxy for its `__class__`."""
    return issubclass(type(value), classes)


def is_array(value: object) -> bool:
    """Whether it is a NumPy array."""
    return is_a(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_data(value: object) -> bool:
    """Whether it is a tensor or a NumPy array."""
    return is_a(value, torch.Tensor) or is_array(value)


def is_plain_on_host(value: object) -> bool:
    """Whether it is a dense CPU tensor. Call under `private.unobserved`."""
    tensor: Any = value
    if not is_a(tensor, torch.Tensor) or dispatches_in_python(tensor) or not tensor.is_cpu:
        return False
    return tensor.layout == torch.strided and not tensor.is_nested


def leaves(value: Any, seen: set[int], depth: int = 3) -> Iterator[Any]:
    """Yield the objects in nested containers, skipping the containers that have been `seen`."""
    if type(value) in _PLAIN or id(value) in seen:
        return
    items = first_items(value, _MAX_ITEMS)
    if items is None:
        yield value
    elif depth and items:
        seen.add(id(value))
        if type(items[0]) not in (int, float):  # a row of a table
            for item in items:
                yield from leaves(item, seen, depth - 1)


def batch_parts(batch: object) -> list[Any]:
    """Return the tensors and arrays of a batch, which may be a dataclass or a library's type.

    The nearest come first. The search ends early in a batch that refers to something large.
    """
    parts = []
    waiting = deque([batch])
    seen = set[int]()
    room = _MAX_BATCH_VALUES
    while waiting:
        value = waiting.popleft()
        if is_data(value):
            parts.append(value)
        elif room > 0 and type(value) not in _PLAIN and id(value) not in seen:
            seen.add(id(value))
            inner = first_items(value, _MAX_ITEMS) or _fields_of(value)
            room -= len(inner)
            waiting += inner
    return parts


def _fields_of(value: object) -> list[Any]:
    """Return an object's attributes, unless it is a model, a function or a module."""
    if callable(value) and not hasattr(type(value), "__getitem__"):
        return []
    if is_a(value, type(sys), torch.nn.Module):
        return []
    return first_items(own_attributes(value), _MAX_ITEMS) or []
