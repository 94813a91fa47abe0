"""Samples the training thread's stack, with whether the device has anything queued."""

import random
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..records.timing import StackTime
from ..runtime import clock, gil
from ..runtime.flag import Flag
from .phases import Phase, PhaseTimer
from .stack_places import Place, Snapshot, Stacks
from .stack_rate import Pace

_LEAD_S = 0.007  # longer than a thread waits for the GIL while another runs Python
_MAX_PLACES = 40
# Samples are filed in batches, as code that has just run is several times quicker.
_BATCH = 8
_LONGEST_BATCH_S = 2.0

# The phase, the clock's turn, the stack, whether the queue was empty, and the seconds.
_Sample = tuple[Phase, int, Snapshot, bool | None, float]


@dataclass
class _Sums:
    seconds: float = 0
    idle_s: float = 0
    visits: int = 0


class Profile:
    """Each sample stands for the time since the one before. It runs on the watcher's thread."""

    def __init__(self, timer: PhaseTimer, stacks: Stacks) -> None:
        self.paused = True  # during warm-up and traced steps
        self.queue_seen = False
        self.pace = Pace()
        self.due = 0.0  # when to call `sample`
        self._timer = timer
        self._stacks = stacks
        self._is_empty: Callable[[], bool | None] | None = None
        self._jitter = random.Random(0)  # a fixed period could lock on to the step's
        self._unsampled_s = self._collecting_s = 0.0
        self._at = self._filed_at = clock.now()
        self._unfiled: deque[_Sample] = deque()
        self._places: dict[tuple[Phase, Place], _Sums] = {}
        self._turn = -1
        self._in_turn = set[Place]()
        self._lock = threading.Lock()

    @property
    def syncs_seen(self) -> bool:
        return self._stacks.knows_of_syncs

    @property
    def overdue(self) -> bool:
        """A call that held the GIL for long has just returned, so it has to be sampled at once."""
        return clock.now() >= self.due + _LEAD_S

    def resume(self, stay_paused: bool) -> None:
        """The next sample stands for the time from now, not for the pause."""
        self._elapsed()
        self.paused = stay_paused

    def skip(self) -> None:
        """The GPU has been busy since the last call, so nobody is to blame for that time."""
        seconds = self._elapsed()
        if not self.paused:
            with self._lock:
                self._unsampled_s += seconds

    def sample(self, stop: Flag) -> None:
        """Take a sample a moment after `due`, at a time that does not depend on the GIL.

        All else is done first: the GIL changes hands often in a hurry.
        """
        if self._is_empty is None:
            self._is_empty = self._timer.queue.watcher()
        if len(self._unfiled) >= _BATCH or self._at - self._filed_at > _LONGEST_BATCH_S:
            self._file()
        gap = self.pace.gap_s(self._timer.turns // 2) * self._jitter.uniform(0.5, 1.5)
        if self.paused:
            self.due = clock.now() + gap
            return
        try:
            if not self.overdue:
                gil.hurry(self)
                if stop.wait(self.due + _LEAD_S - clock.now()):
                    return
            phase = self._timer.current
            turn = self._timer.turns
            paused = self.paused
            stack = self._stacks.snapshot()
            empty = self._is_empty()
        finally:
            gil.relax(self)
        seconds = self._elapsed()
        if not paused:
            self._unfiled.append((phase, turn, stack, empty, seconds))
        self.due = self._at + gap - _LEAD_S

    def take(self) -> tuple[tuple[StackTime, ...], float]:
        """The samples since the last call, and the time that was not sampled."""
        self._file()
        with self._lock:
            places, self._places = self._places, {}
            unsampled, self._unsampled_s = self._unsampled_s, 0.0
        kept: dict[tuple[Phase, Place], _Sums] = {}
        for (phase, place), sums in sorted(places.items(), key=lambda item: -item[1].seconds):
            key = (phase, place if len(kept) < _MAX_PLACES else (place[0], (), None))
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

    def _file(self) -> None:
        with self._lock:
            self._filed_at = self._at
            while self._unfiled:
                phase, turn, stack, empty, seconds = self._unfiled.popleft()
                place = self._stacks.place(stack)
                self.pace.note(seconds, phase, place, empty)
                self.queue_seen |= empty is not None
                if turn != self._turn or len(self._in_turn) > _MAX_PLACES:
                    self._turn = turn
                    self._in_turn = set()
                sums = self._places.setdefault((phase, place), _Sums())
                sums.seconds += seconds
                sums.idle_s += 0 if empty is False else seconds
                sums.visits += place not in self._in_turn
                self._in_turn.add(place)

    def _elapsed(self) -> float:
        """A garbage collection holds a sample up, but is not the fault of the line it fell on."""
        at = clock.now()
        collecting_s = self._timer.collecting_s
        seconds = at - self._at - (collecting_s - self._collecting_s)
        self._at = at
        self._collecting_s = collecting_s
        return max(seconds, 0)
