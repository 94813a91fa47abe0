"""Samples the training thread's stack, together with whether the GPU is idle at that moment.

Each sample stands for the time since the one before. The watcher's thread takes the samples
(`StackSampler`) and the training thread adds them up (`StackCollector`).
"""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..records.timing import StackTime
from ..runtime import clock, gil
from ..runtime.flag import Flag
from .phases import Phase, PhaseTimer
from .stack_places import Place, Snapshot, StackReader
from .stack_rate import SampleRate

# Longer than a thread oversleeps, and then waits for the GIL while another runs Python.
LEAD_S = 0.007 + 2 * clock.WAIT_TICK_S
# A loader that drops the GIL for a moment in each sample keeps this thread waiting for longer.
_MAX_LEAD_S = 0.1
_LEAD_GROWTH = 2
_LEAD_DECAY = 0.98
MAX_PLACES = 40
# Stacks are looked up in batches, as code that has just run is several times quicker.
_BATCH = 8
_MAX_BATCH_S = 2.0


class Sample(NamedTuple):
    """One sample, less its stack."""

    number: int
    phase: Phase
    boundaries: int  # `PhaseTimer`'s count, which tells one step from the next
    gpu_is_idle: bool | None
    seconds: float
    age_s: float  # since the thread entered the phase


class _Look(NamedTuple):
    """Where the training thread was at one moment."""

    at: float
    phase: Phase
    boundaries: int
    age_s: float
    paused: bool
    stack: Snapshot


class SamplingOrders(NamedTuple):
    """What the training thread asks of the sampler. It is replaced as a whole."""

    paused: bool = True  # during the warm-up and traced steps
    thorough: bool = False
    restarts: int = 0  # rises when the run has changed, so samples should be frequent again
    even_gap_s: float | None = None  # between samples, in place of a gap that grows
    # No sample stands for time before this, with `PhaseTimer.interrupted_s` as it was then.
    counts_from: tuple[float, float] = (0, 0)


class StackSampler:
    """Takes the samples. It belongs to the watcher's thread, and publishes three attributes.

    Attributes:
        placed: a queue of samples, each with its place.
        unplaced: the latest samples, each with its stack. They will be in `placed` later.
        unsampled_s: all the time for which the GPU was too busy to need samples.
    """

    def __init__(
        self,
        timer: PhaseTimer,
        reader: StackReader,
        orders: Callable[[], SamplingOrders],
    ) -> None:
        self.placed: deque[tuple[Sample, Place]] = deque()
        self.unplaced: tuple[tuple[Sample, Snapshot], ...] = ()
        self.unsampled_s = 0.0
        self.due_at = 0.0  # when to call `sample`
        self._timer = timer
        self._reader = reader
        self._orders = orders
        self._rate = SampleRate()
        self._restarts = 0
        self._gpu_is_idle: Callable[[], bool | None] | None = None
        self._jitter = random.Random(0)  # a fixed period could lock on to the step's
        self._lead_s = LEAD_S  # from `due_at` to the sample
        self._count = 0
        self._placed_at = clock.now()
        self._counted_to = (self._placed_at, 0.0)
        self._skipping = True
        self._was_even = False
        self._handed_over: _Look | None = None  # written by the GPU sampler's thread

    @property
    def is_overdue(self) -> bool:
        """Whether a call that held the GIL for long has just returned, and is to be sampled now."""
        return clock.now() >= self.due_at + self._lead_s

    def look_if_overdue(self) -> None:
        """Keeps the stack for the next `sample`. The GPU sampler's thread calls it as it wakes.

        After a call that held the GIL, either thread may get it first. If that is not the watcher,
        training has gone on to its next line by the watcher's turn.
        """
        if self.is_overdue and not self._skipping:
            self._handed_over = self._look()

    def skip(self) -> None:
        """The GPU has been busy since the last call, so no line is to blame for that time."""
        self._skipping = True
        seconds = self._elapsed()
        if not self._orders().paused:
            self.unsampled_s += seconds

    def rest(self, until: float) -> None:
        """No sample is to stand for the time up to `until`, as a profile stands for it."""
        self._skipping = True
        self._was_even = False
        self._counted_to = max(self._counted_to, (until, self._timer.interrupted_s))
        self.due_at = clock.now()

    def sample(self, stop: Flag) -> None:
        """Takes a sample a moment after `due_at`, at a time that does not depend on the GIL.

        All else is done first, since the GIL changes hands often while this thread hurries.
        """
        self._skipping = False
        if self._gpu_is_idle is None:
            self._gpu_is_idle = self._timer.stream.idle_query()
        gap_s = self._next_gap_s()
        was_even, self._was_even = self._was_even, self._orders().even_gap_s is not None
        if self._was_even and not was_even:  # or this one would outweigh those that follow
            self._elapsed()
            self.due_at = clock.now() + gap_s
            return
        if self._orders().paused:
            self.due_at = clock.now() + gap_s
            return
        was_overdue = self.is_overdue
        try:
            if not was_overdue:
                gil.hurry(self)
                if stop.wait(self.due_at + self._lead_s - clock.now()):
                    return
            look = self._handed_over
            if look is None or look.at < max(self.due_at, self._counted_to[0]):
                look = self._look()
            gpu_is_idle = self._gpu_is_idle()
        finally:
            gil.relax(self)
        seconds = self._elapsed()
        if not look.paused:
            self._count += 1
            sample = Sample(
                self._count, look.phase, look.boundaries, gpu_is_idle, seconds, look.age_s
            )
            self.unplaced = (*self.unplaced, (sample, look.stack))
        self._adapt_lead(was_overdue and look.phase.kind == "input" and gpu_is_idle is not None)
        self.due_at = self._counted_to[0] + gap_s - LEAD_S

    def _adapt_lead(self, was_late_in_loader: bool) -> None:
        """A late sample falls where the GIL is let go for long, as in collating. Wake sooner."""
        factor = _LEAD_GROWTH if was_late_in_loader else _LEAD_DECAY
        self._lead_s = min(max(self._lead_s * factor, LEAD_S), _MAX_LEAD_S)

    def _look(self) -> _Look:
        return _Look(
            at=clock.now(),
            phase=self._timer.locate(),
            boundaries=self._timer.boundaries,
            age_s=clock.now() - self._timer.since,
            paused=self._orders().paused,
            stack=self._reader.snapshot(),
        )

    def _next_gap_s(self) -> float:
        orders = self._orders()
        sampled_at = self._counted_to[0]
        if len(self.unplaced) >= _BATCH or sampled_at - self._placed_at > _MAX_BATCH_S:
            self._placed_at = sampled_at
            self._place_batch(orders.thorough)
        if orders.restarts != self._restarts:
            self._restarts = orders.restarts
            self._rate.restart()
        steps = self._timer.boundaries // 2
        even_s = orders.even_gap_s
        gap_s = self._rate.even_gap_s(even_s) if even_s else self._rate.gap_s(steps)
        return gap_s * self._jitter.uniform(0.5, 1.5)

    def _place_batch(self, thorough: bool) -> None:
        for sample, stack in self.unplaced:
            place = self._reader.place(stack)
            self._rate.note(sample.seconds, sample.phase, place, sample.gpu_is_idle, thorough)
            self.placed.append((sample, place))
        self.unplaced = ()

    def _elapsed(self) -> float:
        """The time since the last call, less garbage collections.

        A collection holds a sample up, but is not the fault of the line that it fell on.
        """
        since, interrupted_before = max(self._counted_to, self._orders().counts_from)
        now = clock.now()
        interrupted_s = self._timer.interrupted_s
        self._counted_to = (now, interrupted_s)
        return max(now - since - (interrupted_s - interrupted_before), 0)


class Stacks(NamedTuple):
    """The part of a `Window` that comes from the samples."""

    times: tuple[StackTime, ...] = ()
    unsampled_s: float = 0
    stream_seen: bool = False


@dataclass
class _Sums:
    """The samples of one place in one phase, added up."""

    seconds: float = 0
    idle_s: float = 0
    visits: int = 0
    weighted_age: float = 0  # each sample's age times its seconds


class StackCollector:
    """Gives `sampler` its orders, and adds up what it publishes, by phase and place."""

    def __init__(self, timer: PhaseTimer, reader: StackReader) -> None:
        self._orders = SamplingOrders()
        self.sampler = StackSampler(timer, reader, lambda: self._orders)
        self._timer = timer
        self._reader = reader
        self._last_added = 0
        self._unsampled_s = 0.0
        self._stream_seen = False
        self._boundaries = -1
        self._places_in_step: set[Place] = set()

    def set_paused(self, paused: bool) -> None:
        self._orders = self._orders._replace(paused=paused)

    def count_from_now(self) -> None:
        """Keeps the next sample from standing for a pause that has just ended."""
        self._orders = self._orders._replace(counts_from=(clock.now(), self._timer.interrupted_s))

    def set_thorough(self, thorough: bool) -> None:
        """Says whether the rules may put a cost on any line, so that every sample counts."""
        self._orders = self._orders._replace(thorough=thorough)

    def set_even_gap(self, seconds: float | None) -> None:
        self._orders = self._orders._replace(even_gap_s=seconds)

    def restart(self) -> None:
        """Has samples taken often again, because the run has changed."""
        self._orders = self._orders._replace(restarts=self._orders.restarts + 1)

    def take(self) -> Stacks | None:
        """Returns the samples since the last call."""
        sums: dict[tuple[Phase, Place], _Sums] = {}
        unplaced = self.sampler.unplaced  # first, or a batch could pass between the two reads
        while self.sampler.placed:
            self._add(sums, *self.sampler.placed.popleft())
        for sample, stack in unplaced:
            if sample.number > self._last_added:
                self._add(sums, sample, self._reader.place(stack))
        before, self._unsampled_s = self._unsampled_s, self.sampler.unsampled_s
        return Stacks(_largest(sums), self._unsampled_s - before, self._stream_seen)

    def _add(self, sums: dict[tuple[Phase, Place], _Sums], sample: Sample, place: Place) -> None:
        if sample.number <= self._last_added:  # it was taken while it had no place yet
            return
        self._last_added = sample.number
        self._stream_seen |= sample.gpu_is_idle is not None
        if sample.boundaries != self._boundaries or len(self._places_in_step) > MAX_PLACES:
            self._boundaries = sample.boundaries
            self._places_in_step = set()
        total = sums.setdefault((sample.phase, place), _Sums())
        total.seconds += sample.seconds
        total.idle_s += 0 if sample.gpu_is_idle is False else sample.seconds
        total.visits += place not in self._places_in_step
        total.weighted_age += sample.age_s * sample.seconds
        self._places_in_step.add(place)


def _largest(sums: dict[tuple[Phase, Place], _Sums]) -> tuple[StackTime, ...]:
    """The places with the most time. The others keep only their activity."""
    kept: dict[tuple[Phase, Place], _Sums] = {}
    for (phase, place), own in sorted(sums.items(), key=lambda item: -item[1].seconds):
        shown = place if len(kept) < MAX_PLACES else Place(place.activity, (), None)
        total = kept.setdefault((phase, shown), _Sums())
        total.seconds += own.seconds
        total.idle_s += own.idle_s
        total.visits += own.visits
        total.weighted_age += own.weighted_age
    return tuple(
        StackTime(
            phase=phase.kind,
            activity=place.activity,
            sites=place.sites,
            library=place.library,
            seconds=round(total.seconds, 5),
            idle_s=round(total.idle_s, 5),
            visits=total.visits,
            mode=phase.mode,
            owner=phase.name,
            calls_synchronize=place.calls_synchronize,
            inside=place.inside,
            age_s=round(total.weighted_age / total.seconds, 5) if total.seconds else 0,
        )
        for (phase, place), total in kept.items()
    )
