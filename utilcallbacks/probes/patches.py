"""Replace an attribute for a while, in a way that is always undone."""

from collections.abc import Callable
from functools import partial
from typing import Any

_ABSENT: Any = object()


class Wrapper:
    """Stands in for a callable: `around(original, *args, **kwargs)` runs in its place.

    A copy or a pickle of its owner gets the original, so that nothing of ours is saved with a
    model. Wrappers of one attribute may be undone in any order.
    """

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self.__wrapped__ = getattr(owner, name)
        self._owner, self._name, self._around = owner, name, around
        self._before = vars(owner).get(name, _ABSENT)
        vars(owner)[name] = self  # past `__setattr__`, which frameworks use for tracking

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._before is _ABSENT:  # a method: look it up on the class, then bind it to the copy
            return partial, (getattr(type(self._owner), self._name), self._owner)
        return next, (iter([self._before]),)

    def undo(self) -> None:
        """Put the original back. Under someone else's wrapper, stay and pass calls through."""
        self._around = _pass_through
        attributes = vars(self._owner)
        top = attributes.get(self._name)
        while isinstance(top, Wrapper) and top._around is _pass_through:
            top = top._before
            if top is _ABSENT:
                del attributes[self._name]
            else:
                attributes[self._name] = top


class Patches:
    """A set of wrappers that are undone together. An owner is an instance or a module."""

    def __init__(self) -> None:
        self._wrappers: list[Wrapper | Patches] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._wrappers.append(Wrapper(owner, name, around))

    def include(self, others: "Patches") -> None:
        """Undo these too, which may also be undone sooner by themselves."""
        self._wrappers.append(others)

    def is_under(self, value: object) -> bool:
        """Whether `value` is one of these wrappers, or wraps one."""
        while value is not None and not any(value is wrapper for wrapper in self._wrappers):
            value = getattr(value, "__wrapped__", None)
        return value is not None

    def undo(self) -> None:
        while self._wrappers:
            self._wrappers.pop().undo()


def _pass_through(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)
