"""Runs torch's profiler for the CPU side of ops. It is told of each op, and changes none.

A process has one profiler, and stopping one that is not running crashes it. So whatever starts the
user's has to end ours first: see `TraceSession`.
"""

import contextlib
import gc
import weakref
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch
from torch._C import _autograd, _profiler

from . import kineto

MARKER_PREFIX = "utilcallbacks mark "
_TIME_MARKERS = 5  # for each reading of the time, of which the shortest is used
_ACTIVITIES = {_profiler.ProfilerActivity.CPU}
# Not `record_function`'s scope: one that is open when the profiler stops would write to freed
# memory as it closes, if another has started by then.
_SCOPES = {_profiler.RecordScope.FUNCTION, _profiler.RecordScope.BACKWARD_FUNCTION}


class Recording(NamedTuple):
    """The profiler's tree of events, with markers that put them on `perf_counter_ns`'s clock."""

    roots: list[Any]
    markers: dict[str, int]  # the time at which each marker was open, by its name


class Profiler:
    """One run of the profiler, on the thread that starts it and on autograd's."""

    def __init__(self) -> None:
        self.displaced = False  # another profiler has been started over this one
        self._markers: dict[str, int] = {}
        self._running = False
        self._lost_its_callback = False  # it is still in place, but the profiler has forgotten it
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        self._undo.enter_context(kineto.without_cpp_warnings())
        self._running = True
        _prepare()
        _autograd._enable_profiler(_config(), _ACTIVITIES, _SCOPES)
        self._add_time_markers("start")

    def stop(self) -> Recording | None:
        """Stop the profiler and return its events, or None if they are lost.

        Call it on the thread that started the profiler, outside backward.
        """
        with self._undo:
            running = self._running and is_enabled()
            self._running = False
            if not running:
                return None
            if not self.displaced:
                return self._disable()
            other_is_open = OtherProfilers().are_open(ignore_ours=True)
            _prepare()  # what follows needs a session to close, and so will their stop
            if is_enabled():
                _autograd._disable_profiler()
            if self._lost_its_callback:  # or each later profile would have its events twice
                _autograd._clear_callbacks()
            if other_is_open:
                _prepare()
            return None

    def stop_in_backward(self) -> Recording:
        """Stop the profiler from within backward, and return its events.

        Backward runs on a copy of the thread's profiler state, so `stop` must still follow.
        """
        self.displaced = True
        self._lost_its_callback = True
        return self._disable()

    def add_marker(self, name: str) -> None:
        """Add a marker of our own to the calling thread's events, and note its time."""
        with _profiler._RecordFunctionFast(MARKER_PREFIX + name):
            now = perf_counter_ns()
        self._markers[name] = now

    def _add_time_markers(self, name: str) -> None:
        for number in range(_TIME_MARKERS):
            self.add_marker(f"{name} {number}")

    def _disable(self) -> Recording:
        try:
            self._add_time_markers("stop")
        finally:
            result = _autograd._disable_profiler()
            kineto.stop_polling_thread()
        return Recording(result.experimental_event_tree(), self._markers)


class OtherProfilers:
    """Tells whether the user is profiling."""

    def __init__(self) -> None:
        self._known: weakref.ref[Any] | None = None

    def are_open(self, ignore_ours: bool = False) -> bool:
        """Whether any profiler is open.

        One that is still warming up shows nowhere but in its own object.
        """
        module = torch.autograd.profiler
        if module._is_profiler_enabled or kineto.serves_a_daemon():
            return True
        if is_enabled() and not ignore_ours:
            return True
        if "ProfilerStep" not in module.KinetoStepTracker._step_dict:  # none was ever made
            return False
        if not (self._known and _is_open(self._known())):
            found = next(filter(_is_open, gc.get_referrers(module.profile)), None)
            self._known = None if found is None else weakref.ref(found)
        return self._known is not None


def is_enabled() -> bool:
    """Whether a profiler of any kind records on this thread."""
    return bool(_autograd._profiler_enabled())


def entry_points() -> list[tuple[Any, str]]:
    """Return the functions through which the user starts a profiler, as a module and a name."""
    from torch.autograd import profiler_legacy

    return [
        (torch.autograd.profiler, "_prepare_profiler"),
        (torch.autograd.profiler, "_enable_profiler"),
        (profiler_legacy, "_enable_profiler_legacy"),
    ]


def _is_open(value: Any) -> bool:
    is_profile = type(value) is torch.autograd.profiler.profile
    return is_profile and getattr(value, "entered", False) and value.kineto_results is None


def _prepare() -> None:
    with kineto.silenced():
        _autograd._prepare_profiler(_config(), _ACTIVITIES)


def _config() -> Any:
    """Return the profiler's settings: inputs and allocations, and nothing else."""
    inputs = True
    allocations = True
    stacks = False
    flops = False
    modules = False
    return _profiler.ProfilerConfig(
        _profiler.ProfilerState.KINETO,
        inputs,
        allocations,
        stacks,
        flops,
        modules,
        _profiler._ExperimentalConfig(),
    )
