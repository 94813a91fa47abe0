"""Replace an attribute for a while, in a way that is always undone."""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from .attributes import stored
from .forks import undo_in_child

_ABSENT: Any = object()


class Wrapper(partial[Any]):
    """Stands in for a callable. As a `partial`, it adds no Python frame to a call.

    A copy or a pickle of its owner gets the original, so that nothing of ours is saved with a
    model. Wrappers of one attribute may be undone in any order, and all are in a forked child.
    """

    def take_place(self, owner: Any, name: str) -> None:
        self.__wrapped__ = getattr(owner, name)
        self._owner = owner
        self._name = name
        self._undone = False
        self._before = vars(owner).get(name, _ABSENT)
        if function := function_behind(self.__wrapped__):  # the class's own would show otherwise
            self.__doc__ = function.__doc__
            self.__module__ = function.__module__
        self._forget = undo_in_child(self.undo)
        vars(owner)[name] = self  # past `__setattr__`, which frameworks use for tracking

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._before is _ABSENT and hasattr(type(self._owner), self._name):
            return getattr, (self._owner, self._name)  # a method, which is then the copy's own
        return next, (iter([self.__wrapped__]),)

    def undo(self) -> None:
        """Put the original back. Under someone else's wrapper, stay and pass calls through."""
        self._undone = True
        self._forget()
        self.__setstate__((self.__wrapped__, (), {}, vars(self)))
        attributes = vars(self._owner)
        top = attributes.get(self._name)
        while isinstance(top, Wrapper) and top._undone:
            top = top._before
            if top is _ABSENT:
                del attributes[self._name]
            else:
                attributes[self._name] = top


def function_behind(value: object) -> FunctionType | None:
    """The Python function of a method or a wrapper. Any other callable is asked nothing."""
    while isinstance(value, Wrapper | MethodType | staticmethod):
        value = value.__wrapped__ if isinstance(value, Wrapper) else value.__func__
    return value if isinstance(value, FunctionType) else None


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
            value = stored(value, "__wrapped__")
        return value is not None

    def undo(self) -> None:
        while self._wrappers:
            self._wrappers[-1].undo()  # it stays listed until then, in case of an interrupt
            del self._wrappers[-1:]
