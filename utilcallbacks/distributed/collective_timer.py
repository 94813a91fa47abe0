"""Adds up the time that this rank spends in collectives, on the device's clock if it has one.

Under NCCL the host does not wait: it queues a kernel that spins until every rank has arrived.
Marks on either side of that kernel time it, and are read later, so nothing here waits.
"""

import random
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ..collectors.phases import PhaseTimer
from ..engines.base import DeviceStream
from ..records.job import Waits
from ..records.timing import PhaseKind
from ..runtime import clock
from ..runtime.guard import Guard

PART = "the timing of collectives"
# A model that makes hundreds in a step has only some of its steps timed, picked at random.
_MAX_A_SECOND = 400
_ALWAYS_TIMED = 8  # in a step
_PENDING_TO_RESOLVE = 32
_MAX_PENDING = 8192


class _Time(NamedTuple):
    at: float
    mark: Any
    queue: DeviceStream
    aside: bool


class CollectiveTimer:
    """The probe's side of it is `probes.job.Stopwatch`."""

    def __init__(self, timer: PhaseTimer, guard: Guard) -> None:
        self.thread = timer.thread
        self.timing = False
        self.entered = 0  # collectives since the last step ended
        self.inside = self.steps = 0
        self._timer = timer
        self._guard = guard
        self._steady = False
        self._weight = 1.0  # the number of steps that the open one stands for
        self._chance = 1.0
        self._counted = 0
        self._began = 0.0
        self._random = random.Random(0)
        self._pending: deque[tuple[_Time, _Time, PhaseKind, float]] = deque(maxlen=_MAX_PENDING)
        self._held: dict[PhaseKind, float] = defaultdict(float)
        self._aside_s = self._longest_s = 0.0

    def attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._guard.run(PART, function, *args)

    def enter(self, new: bool) -> None:
        self.entered += new
        self.inside += 1

    def leave(self) -> None:
        self.inside = max(self.inside - 1, 0)

    def now(self, queue: DeviceStream | None = None) -> _Time:
        marked = queue or self._timer.queue
        return _Time(clock.now(), marked.mark(), marked, queue is not None)

    def count(self, first: _Time, last: _Time) -> None:
        self._counted += 1
        self._pending.append((first, last, self._timer.current.kind, self._weight))

    def step_begin(self, traced: bool) -> None:
        picked = self._chance == 1 or self._random.random() < self._chance
        self.timing = self._steady and picked and not traced
        self._weight = 1 / self._chance
        self._counted = 0
        self._began = clock.now()

    def step_end(self) -> None:
        if self.timing:
            affordable = max(_MAX_A_SECOND * (clock.now() - self._began), _ALWAYS_TIMED)
            self._chance = min(affordable / max(self._counted, 1), 1)
        self.timing = self._steady
        self._weight = 1
        self.entered = 0
        self.inside = 0
        self.steps += 1
        if len(self._pending) > _PENDING_TO_RESOLVE:
            self.attempt(self._resolve)

    def warmed_up(self) -> None:
        self.timing = self._steady = True

    def take(self) -> Waits:
        """The time since the last call."""
        self._resolve()
        held = {kind: round(seconds, 6) for kind, seconds in self._held.items()}
        waits = Waits(held, round(self._aside_s, 6), round(self._longest_s, 6))
        self._held.clear()
        self._aside_s = self._longest_s = 0.0
        return waits

    def close(self) -> None:
        self.timing = self._steady = False
        self._pending.clear()

    def _resolve(self) -> None:
        while self._pending:
            first, last, kind, weight = self._pending[0]
            seconds: float | None = last.at - first.at
            if first.mark is not None and last.mark is not None:
                seconds = last.queue.between(first.mark, last.mark)
            if seconds is None:
                return
            self._pending.popleft()
            if last.aside:
                self._aside_s += seconds * weight
            else:
                self._held[kind] += seconds * weight
                if kind != "checkpoint":
                    self._longest_s = max(self._longest_s, seconds * weight)
