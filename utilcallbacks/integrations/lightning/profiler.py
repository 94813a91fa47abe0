"""Puts a context around the actions that Lightning announces to its profiler."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ContextDecorator, contextmanager
from typing import Any

from ...runtime.attributes import own_attributes
from ...runtime.patches import Patches

Context = AbstractContextManager[Any]


class ProfilerHooks:
    """Patches a profiler, so that each action also runs in a context of ours.

    `context_of(action)` is asked once for each of Lightning's actions, and may give None.
    """

    def __init__(self, context_of: Callable[[str], Context | None]) -> None:
        self._context_of = context_of
        self._actions: dict[str, _Action] = {}

    def attach(self, profiler: Any, patches: Patches) -> None:
        own = own_attributes(profiler).keys()
        if type(profiler).__name__ == "PassThroughProfiler":
            if "profile" in own:  # another monitor's, which bypasses `start` and `stop`
                patches.wrap(profiler, "profile", self._profile_too)
            elif own.isdisjoint(("start", "stop")):
                # Quicker than the idle profiler's own, which pays for much of what we add.
                patches.replace(profiler, "profile", self._profile)
        patches.wrap(profiler, "start", self._start)
        patches.wrap(profiler, "stop", self._stop)

    def _profile(self, action_name: Any) -> "_Action":
        """Returns the action's context. The user's own are not kept: their names may vary."""
        if type(action_name) is not str:
            return _Action(action_name, None)
        if action := self._actions.get(action_name):
            return action
        if not action_name.startswith("[") and action_name != "save_checkpoint":
            return _Action(action_name, None)
        action = self._actions[action_name] = _Action(action_name, self._context_of(action_name))
        return action

    @contextmanager
    def _profile_too(self, original: Any, action_name: str) -> Iterator[Any]:
        with original(action_name) as entered, self._profile(action_name):
            yield entered

    def _start(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._profile(args[0] if args else kwargs.get("action_name")).__enter__()
        return result

    def _stop(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._profile(args[0] if args else kwargs.get("action_name")).__exit__(None, None, None)
        return original(*args, **kwargs)


class _Action(ContextDecorator):
    """Like what `Profiler.profile` returns: a context that gives its name, and a decorator."""

    def __init__(self, name: Any, context: Context | None) -> None:
        self._name = name
        self._context = context

    def __enter__(self) -> Any:
        if self._context:
            self._context.__enter__()
        return self._name

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if self._context:
            self._context.__exit__(kind, error, traceback)
