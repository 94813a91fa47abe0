"""Adds up the time that this rank spends in collectives, on the device's clock if it has one.

Under NCCL the host does not wait: it launches a kernel that spins until every rank has arrived.
Events on either side of that kernel time it, and are read later, so nothing here waits.
"""

import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..collectors.pending import PendingSpans, Timestamp
from ..collectors.phases import PhaseTimer
from ..engines.base import DeviceStream
from ..records.job import Waits
from ..records.timing import PhaseKind
from ..runtime import clock
from ..runtime.guard import Guard, Part

_Result = TypeVar("_Result")

# A model that makes hundreds in a step has only some of its steps timed, picked at random.
_MAX_A_SECOND = 400
_ALWAYS_TIMED = 8  # in a step


class _Collective(NamedTuple):
    """A collective whose time has yet to be read."""

    phase: PhaseKind
    weight: float  # the number of steps that its own stands for
    on_side_stream: bool


class CollectiveTimer:
    """Is told of each collective by the framework's hooks, and times some or all of them.

    It belongs to the training thread. During a backward pass, which that thread waits for,
    autograd's thread acts for it. The hooks run their code through `attempt`.

    Attributes:
        thread: the one that trains.
        timing: False in steps that are not timed.
        steps: how many have ended.
        entered: how many collectives have begun since then.
        inside: how many are under way.
    """

    def __init__(self, timer: PhaseTimer, guard: Guard) -> None:
        self.thread = timer.thread
        self.timing = False
        self.steps = 0
        self.entered = 0
        self.inside = 0
        self._timer = timer
        self._guard = guard
        self._steady = False
        self._chance = 1.0  # that a step is timed
        self._weight = 1.0
        self._timed_in_step = 0
        self._step_began = 0.0
        self._random = random.Random(0)
        self._pending: PendingSpans[_Collective] = PendingSpans(self._add)
        self._blocked_s: dict[PhaseKind, float] = defaultdict(float)
        self._side_stream_s = 0.0
        self._longest_s = 0.0

    def attempt(self, function: Callable[..., _Result], *args: Any) -> _Result | None:
        """Calls `function`. If it raises, collectives are no longer timed."""
        return self._guard.run(Part.COLLECTIVE_TIMING, function, *args)

    def enter(self, new: bool) -> None:
        """A collective begins or, if not `new`, is waited for. `leave` follows."""
        self.entered += new
        self.inside += 1

    def leave(self) -> None:
        self.inside = max(self.inside - 1, 0)

    def timestamp(self, side_stream: DeviceStream | None = None) -> Timestamp:
        """Returns a time for `count`, in the stream that trains or in another."""
        return Timestamp.record(side_stream or self._timer.stream, clock.now())

    def count(self, start: Timestamp, end: Timestamp) -> None:
        """The time between the two went to a collective."""
        self._timed_in_step += 1
        on_side_stream = end.stream is not self._timer.stream
        collective = _Collective(self._timer.current.kind, self._weight, on_side_stream)
        self._pending.add(start, end, collective)

    def step_begin(self, traced: bool) -> None:
        picked = self._chance == 1 or self._random.random() < self._chance
        self.timing = self._steady and picked and not traced
        self._weight = 1 / self._chance
        self._timed_in_step = 0
        self._step_began = clock.now()

    def step_end(self) -> None:
        if self.timing:
            affordable = max(_MAX_A_SECOND * (clock.now() - self._step_began), _ALWAYS_TIMED)
            self._chance = min(affordable / max(self._timed_in_step, 1), 1)
        self.timing = self._steady
        self._weight = 1
        self.entered = 0
        self.inside = 0
        self.steps += 1
        self.attempt(self._pending.resolve_if_many)

    def warm_up_ended(self) -> None:
        self._steady = True
        self.timing = True

    def take(self) -> Waits | None:
        """Returns the time since the last call, or None once the timing has failed."""
        return self.attempt(self._take)

    def close(self) -> None:
        self._steady = False
        self.timing = False
        self._pending.clear()

    def _take(self) -> Waits:
        self._pending.resolve()
        waits = Waits(
            held={kind: round(seconds, 6) for kind, seconds in self._blocked_s.items()},
            aside_s=round(self._side_stream_s, 6),
            longest_s=round(self._longest_s, 6),
        )
        self._blocked_s.clear()
        self._side_stream_s = 0.0
        self._longest_s = 0.0
        return waits

    def _add(self, collective: _Collective, measured_s: float) -> None:
        seconds = measured_s * collective.weight
        if collective.on_side_stream:
            self._side_stream_s += seconds
            return
        self._blocked_s[collective.phase] += seconds
        if collective.phase != "checkpoint":
            self._longest_s = max(self._longest_s, seconds)
