"""Replace an attribute for a while, in a way that is always undone."""

from collections.abc import Callable
from functools import partial
from typing import Any

_ABSENT: Any = object()


class Wrapper(partial[Any]):
    """Stands in for a callable. As a `partial`, it adds no Python frame to a call.

    A copy or a pickle of its owner gets the original, so that nothing of ours is saved with a
    model. Wrappers of one attribute may be undone in any order.
    """

    def take_place(self, owner: Any, name: str) -> None:
        self.__wrapped__ = getattr(owner, name)
        self._owner, self._name, self._undone = owner, name, False
        self._before = vars(owner).get(name, _ABSENT)
        vars(owner)[name] = self  # past `__setattr__`, which frameworks use for tracking

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._before is _ABSENT:  # a method: look it up on the class, then bind it to the copy
            return partial, (getattr(type(self._owner), self._name), self._owner)
        return next, (iter([self._before]),)

    def undo(self) -> None:
        """Put the original back. Under someone else's wrapper, stay and pass calls through."""
        self._undone = True
        self.__setstate__((self.__wrapped__, (), {}, vars(self)))
        attributes = vars(self._owner)
        top = attributes.get(self._name)
        while isinstance(top, Wrapper) and top._undone:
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
        """`around(original, *args, **kwargs)` runs in its place."""
        self.replace(owner, name, partial(around, getattr(owner, name)))

    def replace(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        """`function` runs in its place, and the original does not."""
        wrapper = Wrapper(function)
        wrapper.take_place(owner, name)
        self._wrappers.append(wrapper)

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
            self._wrappers[-1].undo()  # it stays listed until then, in case of an interrupt
            del self._wrappers[-1:]
