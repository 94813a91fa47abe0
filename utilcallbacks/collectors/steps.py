"""Counts and times steps and validation passes, on the device's clock where there is one."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..analysis.totals import StepCounts, add_compile
from ..records.base import Mode
from ..records.setup import Compile
from ..runtime import clock
from ..runtime.guard import Guard
from .phases import TIMING, PhaseTimer

_SHORTEST_COMPILE_S = 0.010  # so only a step that is this much longer than usual may hold one
_FIRST_STEPS = 3
# A mark costs microseconds. The gap between two grows with the steps timed since the last pause,
# up to this, so that a short epoch is timed too.
_MARK_EVERY_S = 0.25
_PENDING_TO_RESOLVE = 8
_MAX_PENDING = 4096


class _Stamp(NamedTuple):
    mark: Any
    at: float


class Aside(NamedTuple):
    """A stretch that is no part of the steady time."""

    first: float
    last: float
    traced: bool = False  # otherwise the framework compiled or tuned


@dataclass
class Counts(StepCounts):
    """The part of a `Window` that is counted here."""

    set_aside: list[Aside] = field(default_factory=list)


class _OfMode:
    """The phases of training's steps or of validation's, and how long those take."""

    __slots__ = ("between", "in_step", "input", "longest_s", "typical_s")

    def __init__(self, timer: PhaseTimer, mode: Mode) -> None:
        self.in_step = timer.phase("step", mode)
        self.between = timer.phase("loop", mode)
        self.input = timer.phase("input", mode)
        self.typical_s: float | None = None
        self.longest_s = 0.0

    def add_ordinary(self, spent: float) -> None:
        typical = self.typical_s
        self.typical_s = spent if typical is None else 0.7 * typical + 0.3 * spent
        if spent > self.in_step.longest:
            self.in_step.longest = spent


class Steps:
    """The host runs ahead of the device, so gaps between its calls are not step times.

    A step's own work empties the processor's caches, so each object touched after it costs about a
    microsecond. Most steps are therefore `routine`: they are counted and timed, and no more.
    """

    def __init__(
        self, timer: PhaseTimer, guard: Guard, compiled: Callable[[Mode, object], Compile | None]
    ) -> None:
        self.done: dict[Mode, int] = {"train": 0, "validation": 0}
        self.progress_at = clock.now()
        self.routine: float = 0  # how many of the next steps, unless one is slow or needs a mark
        self.tracing_s = 0.0  # that starting and reading the open step's trace has taken
        self._routine_until = 0.0
        self._timer = timer
        self._guard = guard
        self._compiled = compiled
        self._of = {mode: _OfMode(timer, mode) for mode in self.done}
        # The phases of a batch's fetch. That of an epoch's first is the epoch's start.
        self.fetches = {mode: own.input for mode, own in self._of.items()}
        self._epoch_start = timer.phase("epoch-start")
        self._counts = Counts()
        self._step_s_before = 0.0
        self._stamp: _Stamp | None = None
        self._stamped = self._unstamped = 0
        self._validation: _Stamp | None = None
        self._validation_aside_s = 0.0
        # (first, last, steps, seconds to leave out); no steps means a validation pass.
        self._pending: deque[tuple[_Stamp, _Stamp, int, float]] = deque(maxlen=_MAX_PENDING)

    def epoch_begin(self) -> None:
        self._counts.epoch_starts += 1
        self.routine = 0
        self.fetches["train"] = self._epoch_start
        self._timer.rebase(self._epoch_start)

    def begin(self, mode: Mode) -> None:
        phase = self._of[mode].in_step
        self._step_s_before = phase.seconds
        self._timer.rebase(phase)

    def end(self, mode: Mode, batch: object, traced: bool, count: int) -> bool:
        """`count` is the number of batches in this step. Returns whether it was routine."""
        own = self._of[mode]
        now = self._timer.rebase(own.between)
        spent = own.in_step.seconds - self._step_s_before
        typical = own.typical_s
        gap = now - self.progress_at
        self.progress_at = now
        self.done[mode] += 1
        if mode == "train":
            self._counts.steps += count
            self._unstamped += count
        slow = spent > (typical or 0) + _SHORTEST_COMPILE_S
        needs_mark = 4 * self._unstamped > self._stamped
        if self.routine and now < self._routine_until and not (slow or needs_mark):
            self.routine -= 1
            own.add_ordinary(spent)
            return True
        self.routine = 0
        self._guard.run(TIMING, self._look, mode, batch, traced, slow, spent, gap)
        return False

    def expect_routine(self, steps: float, until: float) -> None:
        """Call after a training step, if nothing is due for this many more, nor until that time."""
        if self._stamp and self.done["train"] > _FIRST_STEPS:
            self.routine = max(steps, 0)
            self._routine_until = min(until, self._stamp.at + _MARK_EVERY_S)

    def longest_s(self, mode: Mode) -> float:
        """The longest time between two steps' ends, routine ones aside."""
        return self._of[mode].longest_s

    def abandon(self, mode: Mode) -> None:
        """The step turned out to have no batch."""
        self._timer.rebase(self._of[mode].between)

    def pause(self) -> None:
        """Training steps stop here, for validation or the epoch's end."""
        if self._stamp and self._unstamped and self._stamp.mark is None:
            self._add_stamp(self.progress_at)
        if self._stamp and self._stamp.mark is None and self._pending:
            # With no marks, the host's clock is right once the framework has drained the queue.
            first, last, steps, aside = self._pending[-1]
            if last is self._stamp and self._timer.queue.is_empty():
                self._pending[-1] = (first, _Stamp(None, clock.now()), steps, aside)
        self._stamp = None
        self.routine = 0
        self.fetches["train"] = self._of["train"].input
        self._timer.rebase(self._of[self._timer.mode].between)

    def validation_begin(self) -> None:
        self.pause()
        self._validation = _Stamp(self._timer.queue.mark(), clock.now())
        self._validation_aside_s = 0.0

    def validation_end(self) -> None:
        self.pause()
        if self._validation:
            last = _Stamp(self._timer.queue.mark(), clock.now())
            self._pending.append((self._validation, last, 0, self._validation_aside_s))
            self._validation = None

    @property
    def device_is_behind(self) -> bool:
        """Whether it had yet to finish some timed steps at the last `take`."""
        return any(steps for _, _, steps, _ in self._pending)

    def take(self, forget_pending: bool = False) -> Counts:
        """The counts since the last call."""
        self._resolve()
        if forget_pending:
            self._pending.clear()
        counts, self._counts = self._counts, Counts()
        return counts

    def close(self) -> None:
        """Let go of the marks now. A forked loader worker that collected one would abort."""
        self._stamp = self._validation = None
        self._pending.clear()

    def _look(
        self, mode: Mode, batch: object, traced: bool, slow: bool, spent: float, gap: float
    ) -> None:
        own = self._of[mode]
        done = self.done[mode]
        now = self.progress_at
        compiled = self._compiled(mode, batch) if slow or done <= _FIRST_STEPS else None
        if traced or compiled:
            self._set_aside(mode, spent, now, compiled)
        elif done > 1:
            own.add_ordinary(spent)
        if gap > own.longest_s and not compiled and (done > 1 or mode == "validation"):
            own.longest_s = gap
        if mode == "train":
            self.fetches[mode] = own.input
            if traced or compiled:
                self._stamp = None
            stamp = self._stamp
            if not stamp or 4 * self._unstamped > self._stamped or now - stamp.at > _MARK_EVERY_S:
                self._add_stamp(now)

    def _set_aside(self, mode: Mode, spent: float, now: float, compiled: Compile | None) -> None:
        """Count the step as a typical one, and keep the rest of its time out of the timings."""
        # A lone validation step has nothing to be compared with, and is mostly its own work.
        own = self._of[mode]
        unknown = spent if mode == "validation" and not compiled else 0
        extra = max(spent - (unknown if own.typical_s is None else own.typical_s), 0)
        if compiled:
            if compiled.seconds is not None and own.typical_s is None:
                extra = min(compiled.seconds, spent)
            add_compile(self._counts.compiles, Compile(compiled.cause, extra, 1, compiled.detail))
        else:
            extra = max(extra, min(self.tracing_s, spent))
            self._counts.traced_s += extra
        own.in_step.seconds -= extra
        self._counts.set_aside.append(Aside(now - extra, now, traced=not compiled))
        self._validation_aside_s += extra

    def _add_stamp(self, now: float) -> None:
        stamp = _Stamp(self._timer.queue.mark(), now)
        if self._stamp:
            if len(self._pending) > _PENDING_TO_RESOLVE:
                self._resolve()
            self._pending.append((self._stamp, stamp, self._unstamped, 0))
        self._stamped = self._stamped + self._unstamped if self._stamp else 0
        self._stamp = stamp
        self._unstamped = 0

    def _resolve(self) -> None:
        while self._pending:
            first, last, steps, aside = self._pending[0]
            seconds: float | None = last.at - first.at
            if first.mark is not None and last.mark is not None:
                seconds = self._timer.queue.between(first.mark, last.mark)
            if seconds is None:
                return
            self._pending.popleft()
            if steps:
                self._counts.timed_steps += steps
                self._counts.timed_s += seconds
            else:
                self._counts.validations += 1
                self._counts.validation_s += max(seconds - aside, 0)
