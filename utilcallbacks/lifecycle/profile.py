"""Samples the training thread's stack, with whether the device has anything queued."""

import contextlib
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter

from ..probes.stacks import Place, Stacks
from ..records.timing import StackTime
from .clock import Clock, Phase

# The gap between samples grows with the time sampled, so a share's error stays near 0.04 while
# the cost falls: 100 samples in the first second, and 4 a second in the end.
_SHORTEST_GAP_S, _LONGEST_GAP_S, _GAPS = 0.010, 0.25, 100
_LEAD_S = 0.020
_QUICK_SWITCH_S = 2e-4
_MOST_PLACES = 40


class _SwitchInterval:
    """Python makes a thread wait 5 ms for the GIL, by when short host code has reached the next
    op and the op gets the blame. So the wait is shortened, just before each sample.
    """

    def __init__(self) -> None:
        self._users, self._usual, self._lock = 0, 0.0, threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    @contextlib.contextmanager
    def shortened(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(_QUICK_SWITCH_S)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._restore()

    def _restore(self) -> None:
        if abs(sys.getswitchinterval() - _QUICK_SWITCH_S) < 2e-6:  # unless the user set it since
            sys.setswitchinterval(self._usual + 1e-9)  # it is stored rounded down to microseconds

    def _after_fork(self) -> None:
        if self._users:
            self._restore()
        self._users, self._lock = 0, threading.Lock()


_SWITCH_INTERVAL = _SwitchInterval()


@dataclass
class _Sums:
    seconds: float = 0
    idle_s: float = 0
    visits: int = 0


class Profile:
    """Each sample stands for the time since the one before. It runs on the watcher's thread."""

    def __init__(self, clock: Clock, stacks: Stacks) -> None:
        self.paused = True  # during warm-up and traced steps
        self.queue_seen = False
        self._clock, self._stacks = clock, stacks
        self._is_empty: Callable[[], bool | None] | None = None
        self._jitter = random.Random(0)  # a fixed period could lock on to the step's
        self._sampled_s = self._unsampled_s = self._collecting_s = 0.0
        self._at = perf_counter()
        self._places: dict[tuple[Phase, Place], _Sums] = {}
        self._turn, self._in_turn = -1, set[Place]()
        self._lock = threading.Lock()

    @property
    def syncs_seen(self) -> bool:
        return self._stacks.knows_of_syncs

    def resume(self, stay_paused: bool) -> None:
        """The next sample stands for the time from now, not for the pause."""
        self._at, self.paused = perf_counter(), stay_paused

    def restart(self) -> None:
        """Sample often again, because the run has changed."""
        self._sampled_s = min(self._sampled_s, 2.0)

    def skip(self) -> None:
        """The GPU has been busy since the last call, so nobody is to blame for that time."""
        seconds = self._elapsed()
        if not self.paused:
            with self._lock:
                self._unsampled_s += seconds

    def sample(self, stop: threading.Event) -> None:
        """Wait for the next sample and take it."""
        if self._is_empty is None:
            self._is_empty = self._clock.queue.watcher()
        gap = min(max(self._sampled_s / _GAPS, _SHORTEST_GAP_S), _LONGEST_GAP_S)
        gap *= self._jitter.uniform(0.5, 1.5)
        if gap > 2 * _LEAD_S:
            lead = _LEAD_S * self._jitter.uniform(0.5, 1.5)
            stop.wait(gap - lead)
            gap = lead
        with _SWITCH_INTERVAL.shortened():
            if stop.wait(gap):
                return
            phase, turn, paused = self._clock.current, self._clock.turns, self.paused
            stack = self._stacks.snapshot()
            empty = self._is_empty()
        seconds = self._elapsed()
        if paused:
            return
        self._sampled_s += seconds
        self.queue_seen |= empty is not None
        place = self._stacks.place(stack)
        if turn != self._turn or len(self._in_turn) > _MOST_PLACES:
            self._turn, self._in_turn = turn, set()
        with self._lock:
            sums = self._places.setdefault((phase, place), _Sums())
            sums.seconds += seconds
            sums.idle_s += 0 if empty is False else seconds
            sums.visits += place not in self._in_turn
        self._in_turn.add(place)

    def take(self) -> tuple[tuple[StackTime, ...], float]:
        """The samples since the last call, and the time that was not sampled."""
        with self._lock:
            places, self._places = self._places, {}
            unsampled, self._unsampled_s = self._unsampled_s, 0.0
        kept: dict[tuple[Phase, Place], _Sums] = {}
        for (phase, place), sums in sorted(places.items(), key=lambda item: -item[1].seconds):
            key = (phase, place if len(kept) < _MOST_PLACES else (place[0], (), None))
            total = kept.setdefault(key, _Sums())
            total.seconds += sums.seconds
            total.idle_s += sums.idle_s
            total.visits += sums.visits
        stacks = tuple(
            StackTime(
                p.kind, *place, round(s.seconds, 5), round(s.idle_s, 5), s.visits, p.mode, p.name
            )
            for (p, place), s in kept.items()
        )
        return stacks, unsampled

    def _elapsed(self) -> float:
        """A garbage collection holds a sample up, but is not the fault of the line it fell on."""
        at, collecting_s = perf_counter(), self._clock.collecting_s
        seconds = at - self._at - (collecting_s - self._collecting_s)
        self._at, self._collecting_s = at, collecting_s
        return max(seconds, 0)
