"""One look at one step: runs the profiler and the hooks, and takes them out of anything's way."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any, ClassVar

import torch

from ....runtime.interrupts import from_signal_handler
from ....runtime.patches import Patches
from ....runtime.sites import Sources
from . import private, profiler
from .c_calls import CCalls
from .calls import Calls, Function
from .events import Op
from .frames import ALWAYS_SNAPSHOTS, drop_snapshot, outwards
from .hooks import Hooks
from .ops import OpReader
from .profiler import Profiler, Recording
from .timeline import Timeline

WATCH_SECONDS = 3.0  # that a look may cost, by the hooks' estimate, before it ends early
READ_SECONDS = 2.0  # for reading the profiler's events, those of backward too
_HANDOVER_SECONDS = 2.0  # that another thread waits for the training thread to end the look
_READINGS_AT_EACH_RATE = 8  # of the allocator, before they become half as frequent

TOO_LONG = "ops late in a step, as tracing has a limit of time"
COMPILED = "ops after a traced step compiled, which ends tracing"
RESIZED = "ops after a NumPy array was resized in place, which tracing would break"
DISPLACED = "ops while your own profiler or debugger ran"
HOOKS_LOST = "ops after tracing lost Python's hooks, as to a debugger or a RecursionError"
IN_THE_WAY = "ops after a fork or a swap of tensors during backward"


class Look:
    """A process has one at a time. All but `abandon` is called on the thread that `start`s it."""

    _current: ClassVar["Look | None"] = None
    _claiming: ClassVar[threading.Lock] = threading.Lock()

    def __init__(
        self, sources: Sources, calls: Calls, on_peak: Callable[[], None], has_profiler: bool
    ) -> None:
        self.thread = threading.current_thread()
        self.unseen: str | None = None  # why it ended before the step did
        self.error: Exception | None = None
        self.budget_ns = WATCH_SECONDS * 1e9
        self._calls = calls
        self._on_peak = on_peak
        self._c_calls = CCalls(sources, has_profiler)
        self._reader = OpReader(threading.get_ident(), READ_SECONDS)
        self._profiler = Profiler() if has_profiler else None
        self._hooks = Hooks(calls, self)
        self._backward_hooks: list[tuple[Any, Hooks]] = []  # with their device
        self._patches = Patches()
        self._pid = os.getpid()
        self._ops_run = 0
        self._next_reading = 0
        self._readings = 0
        self._stopped = threading.Event()

    @property
    def ops(self) -> list[Op]:
        """In the order in which they began."""
        return sorted([*self._reader.ops, *self._c_calls.ops], key=lambda op: op.start)

    @property
    def timelines(self) -> dict[int, Timeline]:
        """By thread."""
        others = (hooks for _, hooks in self._backward_hooks)
        return {hooks.thread: hooks.timeline for hooks in (*others, self._hooks)}

    @classmethod
    def is_under_way(cls) -> bool:
        """Whether the process has one. One that was abandoned, and has no hooks left, ends here."""
        look = cls._current
        if look and look.budget_ns < 0 and look._can_stop_here():
            look.stop()
        return cls._current is not None

    def claim(self) -> bool:
        """Become the process's look, unless another thread has been quicker."""
        with Look._claiming:
            if Look._current is not None:
                return False
            Look._current = self
            return True

    def start(self, devices: Sequence[Any]) -> None:
        """`devices` are those whose backward passes may run Python code of the user's."""
        if self._profiler:
            for module, name in profiler.entry_points():
                self._patches.wrap(module, name, self._around_their_profiler)
            # It refuses a tensor that the profiler has a weak reference to.
            self._patches.wrap(torch._C, "_swap_tensor_impl", self._around_with_pause)
            if hasattr(os, "fork"):  # the child would record for all its life
                self._patches.wrap(os, "fork", self._around_with_pause)
            self._profiler.start()
            for device in devices:
                private.on_backward_thread(device, partial(self._follow_backward, device))
        self._hooks.install()

    def stop(self) -> None:
        """Undo all that is still in place. What was seen stays."""
        if self._stopped.is_set():
            return
        try:
            if not self._hooks.installed:
                self._drop_ops_after(self._hooks.timeline.latest)
            self._hooks.remove()
            for _, hooks in self._backward_hooks:
                hooks.retire()
        finally:
            try:
                self._stop_profiler()
            finally:
                self._release()

    def finish(self, failed: bool) -> None:
        """The step is over. After an error the device is left alone, as it may be unusable."""
        self.stop()
        if not failed and not private.is_capturing():
            for device, hooks in self._backward_hooks:
                private.on_backward_thread(device, hooks.remove)
        if ALWAYS_SNAPSHOTS and sys.gettrace() is None and sys.getprofile() is None:
            for frame in outwards(sys._getframe(1)):
                drop_snapshot(frame)

    def abandon(self, unseen: str | None = None) -> None:
        """From any thread: have the training thread stop at its next chance."""
        self.unseen = self.unseen or unseen
        self.budget_ns = -1

    def on_call(self, function: Function) -> None:
        if function.starts_compiling:
            self.unseen = COMPILED
            self.abandon()
        elif function.starts_backward:
            self._on_peak()  # every activation is alive at the turn

    def on_builtin(self, hooks: Hooks, frame: FrameType, builtin: Any) -> None:
        self._c_calls.hear(hooks.timeline, frame, builtin)

    def after_op(self) -> None:
        self._ops_run += 1
        if self._ops_run >= self._next_reading:
            self._next_reading = self._ops_run + 2 ** (self._readings // _READINGS_AT_EACH_RATE)
            self._readings += 1
            self._on_peak()

    def on_budget_spent(self, hooks: Hooks) -> None:
        if self.budget_ns >= 0:
            self.abandon(TOO_LONG)
        if hooks is not self._hooks:
            hooks.remove()
        elif not private.in_backward():
            self.stop()

    def on_obstacle(self, hooks: Hooks) -> None:
        """The hooks have to go at once, also in backward."""
        self.abandon(RESIZED)
        self.on_budget_spent(hooks)
        hooks.remove()

    def on_error(self, error: Exception) -> None:
        self.error = self.error or error

    def _follow_backward(self, device: Any) -> None:
        """Called on the device's backward thread. The CPU's is the training thread itself."""
        if threading.get_ident() not in self.timelines and self._profiler:
            self._profiler.mark(f"thread {threading.get_ident()}")
            hooks = Hooks(self._calls, self)
            self._backward_hooks.append((device, hooks))
            hooks.install()

    def _around_their_profiler(
        self, start: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self._contain(self._make_way, DISPLACED)
        if not self._stopped.is_set() and self._profiler:
            self._profiler.displaced = True
        return start(*args, **kwargs)

    def _around_with_pause(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Run `function` with no profiler, and with nothing that the profiler had kept."""
        if not self._can_stop_here():
            if profiler.is_enabled():
                self._contain(self._make_way, IN_THE_WAY)
            return function(*args)
        self._contain(self._stop_profiler)
        try:
            return function(*args)
        finally:
            self._contain(self._resume)

    def _resume(self) -> None:
        if os.getpid() == self._pid and not self._stopped.is_set() and not self.error:
            self._profiler = Profiler()
            self._profiler.start()

    def _make_way(self, unseen: str) -> None:
        self.abandon(unseen)
        if self._can_stop_here():
            self.stop()
        elif not (private.in_backward() and profiler.is_enabled()):
            self._stopped.wait(_HANDOVER_SECONDS)
        elif self._profiler and not self._profiler.displaced:
            self._read(self._profiler.stop_in_backward)

    def _can_stop_here(self) -> bool:
        return threading.get_ident() == self.thread.ident and not private.in_backward()

    def _stop_profiler(self) -> None:
        if self._profiler:
            self._read(self._profiler.stop)

    def _read(self, stop: Callable[[], Recording | None]) -> None:
        """The hooks are off meanwhile, as all that they would hear is ours."""
        with self._hooks.paused():
            if recording := stop():
                self._reader.read(recording)
            del recording
        if self._reader.out_of_time:
            self.abandon(TOO_LONG)

    def _drop_ops_after(self, time: int) -> None:
        """The hooks were lost then, so a later op has no line."""
        self._reader.until = time
        self.unseen = self.unseen or HOOKS_LOST

    def _contain(self, function: Callable[..., None], *args: Any) -> None:
        """For work of ours within a call of the user's."""
        try:
            function(*args)
        except Exception as error:
            if from_signal_handler(error):
                raise
            self.on_error(error)

    def _release(self) -> None:
        self._patches.undo()
        self._stopped.set()
        if Look._current is self:
            Look._current = None

    @classmethod
    def _forget_in_child(cls) -> None:
        cls._claiming = threading.Lock()
        if look := cls._current:
            look._hooks.remove()
            look._release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Look._forget_in_child)
