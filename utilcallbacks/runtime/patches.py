"""Changes to other people's objects that are always undone, also in a forked child."""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from .attributes import stored
from .forks import undo_in_child

_ABSENT: Any = object()


class Patches:
    """A set of changes that are undone together, the latest first. It can then be used again.

    A forked child, such as a loader's worker, undoes them all by itself.
    """

    def __init__(self) -> None:
        self._changes: list[Wrapper | _Cleanup | Patches] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Run `around(original, *args, **kwargs)` for a callable of an instance or a module."""
        self.replace(owner, name, partial(around, getattr(owner, name)))

    def replace(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        """Run `function` in place of a callable of an instance or a module."""
        wrapper = Wrapper(function)
        wrapper.install(owner, name)
        self._changes.append(wrapper)

    def assign(self, owner: Any, name: str, value: object) -> None:
        """Set an attribute that `owner` has to `value` itself, where a `Wrapper` will not do.

        That is so for a class's method, which has to bind, and for a closure's cell. If someone
        else sets the attribute afterwards, theirs stays, and it may go on calling `value`.
        """
        before = _own_value(owner, name)

        def restore() -> None:
            if _own_value(owner, name) is value:
                setattr(owner, name, before)

        self.on_undo(restore)
        setattr(owner, name, value)

    def on_undo(self, callback: Callable[[], object]) -> None:
        """Have `callback` take back a change of another kind, such as a hook.

        It must be safe to call twice, as after an interrupt. It must take no lock: in a forked
        child, the thread that held it is gone.
        """
        self._changes.append(_Cleanup(callback))

    def include(self, others: "Patches") -> None:
        """Undo `others` with these. They may also be undone sooner by themselves."""
        self._changes.append(others)

    def suspend(self) -> None:
        """Have this set's wrappers pass calls straight through, until `resume`."""
        for change in self._changes:
            change.suspend()

    def resume(self) -> None:
        for change in self._changes:
            change.resume()

    def is_under(self, value: object) -> bool:
        """Whether `value` is one of this set's wrappers, or wraps one."""
        while value is not None and not any(value is change for change in self._changes):
            value = stored(value, "__wrapped__")
        return value is not None

    def undo(self) -> None:
        """Take every change back. After an interrupt, another call finishes the work."""
        while self._changes:
            self._changes[-1].undo()  # it stays listed until then, in case of an interrupt
            del self._changes[-1:]


class Wrapper(partial[Any]):
    """Stands in for a callable. As a `partial`, it adds no Python frame to a call.

    A copy or a pickle of its owner gets the original, so that nothing of ours is saved with a
    model. Wrappers of one attribute may be undone in any order.
    """

    def install(self, owner: Any, name: str) -> None:
        """Take the place of `owner.<name>`."""
        self.__wrapped__ = getattr(owner, name)
        self._owner = owner
        self._name = name
        # What it calls unless it is suspended. None once it is undone.
        self._active: tuple[Any, ...] | None = (self.func, self.args, self.keywords)
        self._before = vars(owner).get(name, _ABSENT)
        if function := function_behind(self.__wrapped__):  # the class's own would show otherwise
            self.__doc__ = function.__doc__
            self.__module__ = function.__module__
        self._cancel_in_child = undo_in_child(self.undo)
        vars(owner)[name] = self  # past `__setattr__`, which frameworks use for tracking

    def suspend(self) -> None:
        """Pass calls through, with no Python code of ours."""
        self._become(self.__wrapped__, (), {})

    def resume(self) -> None:
        if self._active:
            self._become(*self._active)

    def undo(self) -> None:
        """Put the original back. Under someone else's wrapper, stay and pass calls through."""
        self._active = None
        self._cancel_in_child()
        self.suspend()
        attributes = vars(self._owner)
        top = attributes.get(self._name)
        while isinstance(top, Wrapper) and top._active is None:
            top = top._before
            if top is _ABSENT:
                del attributes[self._name]
            else:
                attributes[self._name] = top

    def _become(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """This is the only way to change which function a `partial` calls."""
        self.__setstate__((function, args, keywords, vars(self)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as the original, by builtins alone, so that loading does not need us."""
        if self._before is _ABSENT and hasattr(type(self._owner), self._name):
            return getattr, (self._owner, self._name)  # a method, which is then the copy's own
        return next, (iter([self.__wrapped__]),)


def function_behind(value: object) -> FunctionType | None:
    """The Python function of a method or a wrapper. Any other callable is asked nothing."""
    while isinstance(value, Wrapper | MethodType | staticmethod):
        value = value.__wrapped__ if isinstance(value, Wrapper) else value.__func__
    return value if isinstance(value, FunctionType) else None


class _Cleanup:
    """A callback that runs when it is undone, and in each child that is forked before that."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback
        self._cancel_in_child = undo_in_child(self.undo)

    def suspend(self) -> None:
        """It stays in force."""

    def resume(self) -> None:
        pass

    def undo(self) -> None:
        self._callback()
        self._cancel_in_child()


def _own_value(owner: Any, name: str) -> Any:
    """An attribute as it is stored. `getattr` on a class would unwrap a descriptor."""
    return vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
