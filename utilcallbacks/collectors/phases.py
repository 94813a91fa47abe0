"""Splits the training thread's time into phases, and finds in which of them the GPU waits.

No phase but the step is meant to queue work. So for a mark put in the device's queue at each end
of a phase, the device's time between the two is the time for which it had nothing to do. Marks
are read later, once the device has passed them, so nothing here waits.
"""

import os
import threading
from collections import deque
from functools import partial
from types import FrameType
from typing import Any

from ..engines.base import DeviceStream
from ..records.base import Mode, Site
from ..records.thresholds import LIMITS
from ..records.timing import PhaseKind, PhaseTime
from ..runtime import clock
from ..runtime.garbage import FullCollections
from ..runtime.guard import Guard
from ..runtime.sites import Sources

TIMING = "step timing"  # the guard's name for this part
_MIN_WAIT_S = LIMITS.least_wait_s
# Marks cost microseconds, so a phase gets a few: at first, and after a long stay. It gets many if
# that stay was a real share of the time since its last one, and no hiccup of the system's.
_FEW_MARKS = 3
_MANY_MARKS = 200
_REAL_SHARE = 0.02
# Once it has had many long stays, only some are marked, and they stand for the others.
_STAYS_ALL_MARKED = 200
_THEN_ONE_IN = 13  # a prime, as workers deliver in turns
_PENDING_TO_RESOLVE = 16
_MAX_PENDING = 4096


class Phase:
    """A running `PhaseTime`."""

    __slots__ = (
        "covered_s",
        "kind",
        "left_at",
        "longest",
        "marks",
        "mode",
        "name",
        "seconds",
        "site",
        "stays",
        "wait_s",
        "waits",
    )

    def __init__(self, kind: PhaseKind, mode: Mode, name: str, site: Site | None) -> None:
        self.kind = kind
        self.mode = mode
        self.name = name
        self.site = site
        self.seconds = self.wait_s = self.longest = 0.0
        self.covered_s: float | None = None  # how long the device works on before it waits here
        self.left_at = clock.now()  # the end of the latest long stay
        self.waits = self.stays = 0
        self.marks = 0 if kind == "step" else _FEW_MARKS

    def add_wait(self, seconds: float) -> None:
        self.waits += 1
        self.wait_s += seconds
        self.longest = max(self.longest, seconds)

    def add_marked(self, spent: float, waited: float) -> None:
        self.add_wait(waited)
        if waited > _MIN_WAIT_S / 20:
            before = spent - waited if self.covered_s is None else self.covered_s
            self.covered_s = 0.7 * before + 0.3 * (spent - waited)

    def leave_late(self, now: float, spent: float) -> None:
        """A long stay has ended. This decides for how many visits it is marked from now on."""
        recurs = spent >= _REAL_SHARE * (now - self.left_at)
        self.left_at = now
        self.marks = _MANY_MARKS if recurs else _FEW_MARKS
        self.stays += 1
        if self.is_thinned and self.stays % _THEN_ONE_IN:
            self.marks = 0

    @property
    def is_thinned(self) -> bool:
        return self.stays > _STAYS_ALL_MARKED and self.covered_s is not None

    def take(self) -> PhaseTime:
        figures = (
            round(self.seconds, 6),
            self.waits,
            round(self.wait_s, 6),
            round(self.longest, 6),
        )
        self.seconds = self.wait_s = self.longest = 0.0
        self.waits = 0
        return PhaseTime(self.kind, self.mode, self.name, self.site, *figures)


class PhaseTimer:
    """The thread is in one phase at a time: the top of `stack`.

    `switch` runs several times a step, so only its calls to the device go through the guard.
    """

    def __init__(self, sources: Sources, guard: Guard) -> None:
        self.queue = DeviceStream()
        self.mode: Mode = "train"
        self.thread = threading.get_ident()
        self.collecting_s = 0.0  # all the time spent in full garbage collections
        self.turns = 0  # rises as each step begins and ends
        self._sources = sources
        self._guard = guard
        self._pid = os.getpid()
        self._phases: dict[object, Phase] = {}
        self.current = self.phase("loop")
        self.since = clock.now()
        self.stack = [self.current]
        self._mark: Any = None
        self._pending: deque[tuple[Phase, Any, Any, float]] = deque(maxlen=_MAX_PENDING)
        self._collection: tuple[float, Any] | None = None
        self._collections = FullCollections(
            on_start=partial(guard.run, TIMING, self._collection_started),
            on_stop=partial(guard.run, TIMING, self._collection_stopped),
        )

    def phase(
        self, kind: PhaseKind, mode: Mode = "train", name: str = "", site: Site | None = None
    ) -> Phase:
        """The phase of this name, made on first use."""
        key = (kind, mode, name)
        if key not in self._phases:
            self._phases[key] = Phase(kind, mode, name, site)
        return self._phases[key]

    def switch(self, new: Phase) -> float:
        """Call when the top of the stack has changed. Returns the time."""
        now = clock.now()
        old = self.current
        spent = now - self.since
        old.seconds += spent
        self.current = new
        self.since = now
        if spent >= _MIN_WAIT_S and old.kind != "step":
            self._guard.run(TIMING, self._leave_late, old, new, spent)
        elif old.marks or new.marks:
            old.marks -= old.marks > 0
            self._mark = self._guard.run(TIMING, self.queue.mark) if new.marks else None
        return now

    def rebase(self, phase: Phase) -> float:
        """Change the phase that the thread is in when nothing is pushed. Returns the time."""
        stack = self.stack
        stack[0] = phase
        self.turns += 1
        return self.switch(stack[-1])

    def take(self, forget_pending: bool = False) -> tuple[PhaseTime, ...]:
        """The time since the last call."""
        self.switch(self.current)
        self._resolve()
        if forget_pending:
            self._pending.clear()
        return tuple(p.take() for p in list(self._phases.values()) if p.seconds or p.waits)

    def watch_collections(self) -> None:
        self._collections.attach()

    def close(self) -> None:
        self._collections.close()
        self.queue = DeviceStream()
        self._mark = None
        self._collection = None
        self._pending.clear()

    def _leave_late(self, old: Phase, new: Phase, spent: float) -> None:
        old.leave_late(self.since, spent)
        end = self._measure_wait(old, self._mark, spent)
        self._mark = (end or self.queue.mark()) if new.marks else None
        if len(self._pending) > _PENDING_TO_RESOLVE:
            self._resolve()

    def _measure_wait(self, phase: Phase, start: Any, spent: float) -> Any:
        end = None if start is None else self.queue.mark()
        if end is not None:
            self._pending.append((phase, start, end, spent))
        elif self.queue.is_empty() is False:
            phase.add_wait(0)
        else:  # at first an upper bound, which the rules cap with the driver's idle time
            covered_s = (phase.covered_s or 0) if phase.is_thinned else 0
            phase.add_wait(max(spent - covered_s, 0))
        return end

    def _resolve(self) -> None:
        while self._pending:
            phase, start, end, spent = self._pending[0]
            waited = self.queue.between(start, end)
            if waited is None:
                return
            self._pending.popleft()
            phase.add_marked(spent, min(waited, spent))

    def _on_training_thread(self) -> bool:
        """A forked worker has the thread's number too, and must not touch the device."""
        return threading.get_ident() == self.thread and os.getpid() == self._pid

    def _collection_started(self) -> None:
        if self._on_training_thread():
            self._collection = (clock.now(), self.queue.mark())

    def _collection_stopped(self, caller: FrameType | None) -> None:
        """A collection can interrupt any line, these included, so it stays off the stack."""
        if not self._on_training_thread() or self._collection is None:
            return
        (started, mark), self._collection = self._collection, None
        spent = clock.now() - started
        called = caller is not None and "collect" in caller.f_code.co_names
        site = self._sources.site_of(caller) if called else None
        phase = self.phase("garbage-collection", name="gc.collect" if called else "", site=site)
        phase.seconds += spent
        self.since += spent
        self.collecting_s += spent
        self._measure_wait(phase, mark, spent)
