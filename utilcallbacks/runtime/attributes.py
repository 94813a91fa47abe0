"""Reads the user's objects without running their code.

`getattr`, `len`, `bool` and slicing may each call a method of the user's, and one that counts,
caches or draws random numbers would then change the run.
"""

from itertools import islice
from types import MemberDescriptorType
from typing import Any

_SEQUENCES: tuple[Any, ...] = (list, tuple, set)


def stored(owner: object, name: str, default: Any = None) -> Any:
    """An instance's attribute, or its class's constant. No property and no `__getattr__` runs."""
    if name in (own := own_attributes(owner)):
        return own[name]
    value = next((vars(cls)[name] for cls in type(owner).__mro__ if name in vars(cls)), default)
    if isinstance(value, MemberDescriptorType):  # a slot
        try:
            return value.__get__(owner)
        except AttributeError:
            return default
    return default if hasattr(type(value), "__get__") else value


def own_attributes(owner: object) -> dict[str, Any]:
    """An object's `__dict__`, or an empty dict if it has none."""
    try:
        attributes = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def has(owner: object, name: str) -> bool:
    """Whether the instance or its class defines `name`, as a property or in any other way."""
    return name in own_attributes(owner) or any(name in vars(cls) for cls in type(owner).__mro__)


def first_items(container: Any, count: int) -> list[Any] | None:
    """The first `count` items of a list, tuple or set, or values of a dict; None for other types.

    A subclass's own methods are bypassed.
    """
    if issubclass(type(container), dict):
        return list(islice(dict.values(container), count))
    for kind in _SEQUENCES:
        if issubclass(type(container), kind):
            return list(islice(kind.__iter__(container), count))
    return None
