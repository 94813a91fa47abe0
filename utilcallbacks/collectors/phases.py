"""Splits the training thread's time into phases: the step, the wait for input, a callback..."""

import threading
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from ..engines.base import DeviceStream
from ..records.base import Mode, Site
from ..records.thresholds import LIMITS
from ..records.timing import PhaseKind, PhaseTime
from ..runtime import clock
from ..runtime.threads import frames_of
from .gpu_waits import GpuWaits, GpuWaitTimer

_MIN_WAIT_S = LIMITS.min_wait_s

PhaseKey = tuple[PhaseKind, Mode, str]  # the last is its name
_IN_EVERY_LOOP: tuple[PhaseKind, ...] = ("step", "input", "transfer", "loop")


class Phase:
    """One part of the loop, with the time spent in it since the last window."""

    __slots__ = ("kind", "mode", "name", "seconds", "site", "waits")

    def __init__(self, kind: PhaseKind, mode: Mode, name: str, site: Site | None) -> None:
        self.kind = kind
        self.mode = mode
        self.name = name
        self.site = site
        self.seconds = 0.0
        self.waits = GpuWaits(timed=kind != "step")

    @property
    def key(self) -> PhaseKey:
        return self.kind, self.mode, self.name

    def take(self) -> PhaseTime:
        """Returns the time so far, and starts again from zero."""
        waits = self.waits
        time = PhaseTime(
            kind=self.kind,
            mode=self.mode,
            name=self.name,
            site=self.site,
            seconds=round(self.seconds, 6),
            waits=waits.count,
            wait_s=round(waits.seconds, 6),
            longest_wait_s=round(waits.longest_s, 6),
        )
        self.seconds = 0.0
        waits.reset()
        return time


class PhaseTimer:
    """Adds the training thread's time to the phase that it is in, which is the top of a stack.

    It switches several times a step, so it is not guarded, and does only arithmetic. Whatever
    touches the device is in `gpu_waits`, which is. Other threads may read its attributes.

    Attributes:
        each_step: the phases of a training step that are not timed in light mode.
        undivided: has their time meanwhile.
    """

    def __init__(self, gpu_waits: GpuWaitTimer) -> None:
        self.thread = threading.get_ident()
        self.mode: Mode = "train"
        self.boundaries = 0  # rises as each step begins, and as it ends
        self.interrupted_s = 0.0  # all the time that `add_interruption` has been given
        self.each_step: set[PhaseKey] = {(kind, "train", "") for kind in _IN_EVERY_LOOP}
        self.undivided = Phase("step", "train", "", None)
        self._gpu_waits = gpu_waits
        self._phases: dict[PhaseKey, Phase] = {}
        self._by_code: dict[CodeType, Phase] = {}
        self.current = self.phase("loop")
        self.since = clock.now()
        self._stack = [self.current]

    def phase(
        self, kind: PhaseKind, mode: Mode = "train", name: str = "", site: Site | None = None
    ) -> Phase:
        """Returns the phase of this name, which is made on first use."""
        key = (kind, mode, name)
        if key not in self._phases:
            self._phases[key] = Phase(kind, mode, name, site)
        return self._phases[key]

    def know_by_code(self, phase: Phase, code: CodeType) -> None:
        """Makes `phase` one of `each_step`. The thread is in it while `code` is on its stack."""
        self.each_step.add(phase.key)
        self._by_code[code] = phase

    def locate(self) -> Phase:
        """The phase that the thread is in, which in light mode only its stack can tell."""
        current = self.current
        if current is not self.undivided:
            return current
        found = map(self._by_code.get, reversed(frames_of(self.thread, "f_code")))
        return next(filter(None, found), self.phase("step"))

    @property
    def stream(self) -> DeviceStream:
        """The stream of the GPU that trains."""
        return self._gpu_waits.stream

    @property
    def is_nested(self) -> bool:
        """Whether a phase has been pushed, and not yet popped."""
        return len(self._stack) > 1

    def push(self, phase: Phase) -> None:
        self._stack.append(phase)
        self._switch(phase)

    def pop(self) -> None:
        stack = self._stack
        if len(stack) > 1:
            left = stack.pop()
            self._switch(stack[-1])
            if left.waits.is_in_long_visit:
                left.waits.is_in_long_visit = left in stack[1:]

    def set_base(self, phase: Phase) -> float:
        """Sets the phase that the thread is in when nothing is pushed. Returns the time."""
        stack = self._stack
        stack[0] = phase
        self.boundaries += 1
        return self._switch(stack[-1])

    def set_mode(self, mode: Mode) -> None:
        self.mode = mode

    def add_interruption(self, phase: Phase, seconds: float) -> None:
        """Gives the last `seconds` to `phase` instead of the current one.

        It leaves the stack alone, so it is safe between any two lines of this class.
        """
        phase.seconds += seconds
        self.since += seconds
        self.interrupted_s += seconds

    def catch_up(self) -> None:
        """Adds the time of the visit that is under way."""
        self._switch(self.current)

    def take(self) -> tuple[PhaseTime, ...]:
        """Returns the time in each phase since the last call."""
        self.catch_up()
        self._gpu_waits.resolve()
        phases = list(self._phases.values())
        return tuple(phase.take() for phase in phases if phase.seconds or phase.waits.count)

    def _switch(self, new: Phase) -> float:
        now = clock.now()
        old = self.current
        spent = now - self.since
        old.seconds += spent
        self.current = new
        self.since = now
        if spent >= _MIN_WAIT_S and old.kind != "step":
            self._gpu_waits.after_long_visit(old.waits, new.waits, now, spent)
            old.waits.is_in_long_visit = old in self._stack[1:]
        elif old.waits.visits_to_time or new.waits.visits_to_time:
            self._gpu_waits.after_short_visit(old.waits, new.waits, now)
        return now


class PhaseContext:
    """A reusable context that times its body as a phase. On other threads it does nothing.

    `phases` has the phase for each mode, and is looked up on entry.
    """

    __slots__ = ("_phases", "_timer")

    def __init__(self, timer: PhaseTimer, phases: Mapping[Mode, Phase]) -> None:
        self._timer = timer
        self._phases = phases

    def __enter__(self) -> None:
        timer = self._timer
        if threading.get_ident() == timer.thread:
            timer.push(self._phases[timer.mode])

    def __exit__(self, kind: object = None, error: object = None, trace: object = None) -> None:
        timer = self._timer
        if threading.get_ident() == timer.thread:
            timer.pop()

    def around(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `original` in this context. It has the form that `Patches.wrap` takes."""
        with self:
            return original(*args, **kwargs)
