"""A cache that does not keep its keys alive."""

import weakref
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class WeakKeys(Generic[_Value]):
    """A dictionary whose entries go when their keys are freed.

    Unlike `WeakKeyDictionary` it runs no Python code at that moment, so it loses no interrupt.
    """

    def __init__(self) -> None:
        self._values: dict[weakref.ref[object], _Value] = {}

    def get(self, key: object, default: _Value) -> _Value:
        return self._values.get(weakref.ref(key), default)

    def setdefault(self, key: object, default: _Value) -> _Value:
        return self._values.setdefault(weakref.ref(key, self._values.pop), default)
