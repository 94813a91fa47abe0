"""Adds up a record's windows, in memory that does not grow with the run."""

from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from ..records.gpus import GpuUse
from ..records.setup import Compile
from ..records.thresholds import LIMITS
from ..records.timing import LoaderLoad, PhaseTime, StackTime, Window

_MAX_STACKS = 400
_MAX_LOADER_STACKS = 40
_Number = TypeVar("_Number", int, float)


def highest(*values: _Number | None) -> _Number | None:
    """The highest of the values that are known."""
    best = None
    for value in values:
        if value is not None and (best is None or value > best):
            best = value
    return best


@dataclass
class StepCounts:
    """Counts and times of steps, validations and compiles. Fields mean what they do in `Window`."""

    steps: int = 0
    epoch_starts: int = 0
    timed_steps: int = 0
    timed_s: float = 0
    validations: int = 0
    validation_s: float = 0
    traced_s: float = 0
    compiles: dict[str, Compile] = field(default_factory=dict)


@dataclass
class Totals(StepCounts):
    """The sum of some windows."""

    seconds: float = 0
    light_s: float = 0
    unsampled_s: float = 0
    measured_s: float = 0
    busy_s: float = 0
    input_seen: bool = True
    queue_seen: bool = False
    no_stream: bool = False
    syncs_seen: bool = False
    gpu_use: GpuUse = field(default_factory=lambda: GpuUse(""))  # tracing and compiling included
    loader: LoaderLoad | None = None
    phases: dict[object, PhaseTime] = field(default_factory=dict)
    next_longest_s: dict[object, float] = field(default_factory=dict)  # by phase, in other windows
    stacks: dict[object, StackTime] = field(default_factory=dict)

    def add(self, window: Window) -> None:
        """Add a window to the sum."""
        self.seconds += window.seconds
        self.steps += window.steps
        self.epoch_starts += window.epoch_starts
        self.timed_steps += window.timed_steps
        self.timed_s += window.timed_s
        self.validations += window.validations
        self.validation_s += window.validation_s
        self.traced_s += window.traced_s
        self.light_s += window.light_s
        self.unsampled_s += window.unsampled_s
        self.measured_s += window.measured_s
        self.busy_s += window.busy_s
        self.input_seen &= window.input_seen
        self.queue_seen |= window.queue_seen
        self.no_stream = window.no_stream
        self.syncs_seen |= window.syncs_seen
        for use in window.cards:
            self.gpu_use = add_uses(self.gpu_use, use)
        if window.loader:
            self.loader = add_loads(self.loader or LoaderLoad(), window.loader)
        for compiled in window.compiles:
            add_compile(self.compiles, compiled)
        for phase in window.phases:
            self._add_phase(phase)
        for stack in window.stacks:
            self._add_stack(stack)

    def as_window(self) -> Window:
        """The sum as one window, with its timings only."""
        return Window(
            end_s=0,
            seconds=self.seconds,
            steps=self.steps,
            epoch_starts=self.epoch_starts,
            timed_steps=self.timed_steps,
            timed_s=self.timed_s,
            validations=self.validations,
            validation_s=self.validation_s,
            traced_s=self.traced_s,
            compiles=tuple(self.compiles.values()),
            phases=tuple(self.phases.values()),
            input_seen=self.input_seen,
            stacks=tuple(self.stacks.values()),
            unsampled_s=self.unsampled_s,
            queue_seen=self.queue_seen,
            no_stream=self.no_stream,
            syncs_seen=self.syncs_seen,
            measured_s=self.measured_s,
            busy_s=self.busy_s,
            loader=self.loader,
        )

    @property
    def device_s(self) -> float:
        """How long the device takes over these steps and validations, with its waits between steps.

        It is more than `seconds` when the host has run ahead, and left work in the queue.
        """
        return self.steps * (self.step_s or 0) + self.validation_s

    @property
    def step_s(self) -> float | None:
        """The mean time from one step's end to the next's, so with its batch's fetch."""
        return self.timed_s / self.timed_steps if self.timed_steps else None

    def host_s(self, *kinds: str) -> float:
        """The host's time in phases of these kinds."""
        return sum(phase.seconds for phase in self.phases.values() if phase.kind in kinds)

    def _add_phase(self, new: PhaseTime) -> None:
        key = (new.kind, new.mode, new.name)
        if old := self.phases.get(key):
            shorter = min(old.longest_wait_s, new.longest_wait_s)
            self.next_longest_s[key] = max(self.next_longest_s.get(key, 0), shorter)
            new = replace(
                new,
                seconds=old.seconds + new.seconds,
                waits=old.waits + new.waits,
                wait_s=old.wait_s + new.wait_s,
                longest_wait_s=max(old.longest_wait_s, new.longest_wait_s),
            )
        self.phases[key] = new

    def _add_stack(self, new: StackTime) -> None:
        place = _place(new)
        if place not in self.stacks and len(self.stacks) >= _MAX_STACKS:
            self._forget_a_stack()
        if old := self.stacks.get(place):
            seconds = old.seconds + new.seconds
            weighted_age = old.age_s * old.seconds + new.age_s * new.seconds
            new = replace(
                new,
                seconds=seconds,
                idle_s=old.idle_s + new.idle_s,
                visits=old.visits + new.visits,
                age_s=weighted_age / seconds if seconds else 0,
            )
        self.stacks[place] = new

    def _forget_a_stack(self) -> None:
        """Drop the lines of the rarest stack, so that a fault that begins late finds room."""
        named = (stack for stack in self.stacks.values() if stack.sites or stack.library)
        if rarest := min(named, key=lambda stack: stack.seconds, default=None):
            del self.stacks[_place(rarest)]
            self._add_stack(replace(rarest, sites=(), library=None))


@dataclass
class Latest:
    """The steady windows since the step time last changed, in which a new fault is not diluted."""

    totals: Totals = field(default_factory=Totals)
    step_s_before: float | None = None

    def add(self, window: Window) -> None:
        """Add a window, or start again from it if its steps differ in length."""
        before = self.totals.step_s
        if before and window.timed_steps >= LIMITS.min_steady_steps:
            change = window.timed_s / window.timed_steps / before - 1
            if abs(change) > LIMITS.step_change:
                # A window that the change fell in is neither the old speed nor the new.
                settled = self.totals.seconds >= LIMITS.min_steady_s or not self.step_s_before
                self.step_s_before = before if settled else self.step_s_before
                self.totals = Totals()
        self.totals.add(window)


def _place(stack: StackTime) -> object:
    phase = (stack.phase, stack.mode, stack.owner)
    return (phase, stack.activity, stack.sites, stack.library, stack.inside)


def add_compile(compiles: dict[str, Compile], new: Compile) -> None:
    """Add `new` to the entry of `compiles` that has the same cause."""
    if old := compiles.get(new.cause):
        seconds = (old.seconds or 0) + (new.seconds or 0)
        new = Compile(new.cause, seconds, old.count + new.count, new.detail or old.detail)
    compiles[new.cause] = new


def add_loads(old: LoaderLoad, new: LoaderLoad) -> LoaderLoad:
    """The sum of two stretches of the same workers."""
    return LoaderLoad(
        seconds=old.seconds + new.seconds,
        cpu_s=old.cpu_s + new.cpu_s,
        disk_wait_s=old.disk_wait_s + new.disk_wait_s,
        read_bytes=old.read_bytes + new.read_bytes,
        busy_threads=max(old.busy_threads, new.busy_threads),
        task_threads=max(old.task_threads, new.task_threads),
        own_s=old.own_s + new.own_s,
        own_cpu_s=old.own_cpu_s + new.own_cpu_s,
        threads_s=old.threads_s + new.threads_s,
        python_s=old.python_s + new.python_s,
        stacks=_longest_stacks(old.stacks + new.stacks),
    )


def _longest_stacks(stacks: tuple[StackTime, ...]) -> tuple[StackTime, ...]:
    """The places with the most time, each once."""
    sums: dict[object, StackTime] = {}
    for stack in stacks:
        known = sums.get(_place(stack))
        seconds = stack.seconds + (known.seconds if known else 0)
        sums[_place(stack)] = replace(stack, seconds=round(seconds, 5))
    return tuple(sorted(sums.values(), key=lambda stack: -stack.seconds)[:_MAX_LOADER_STACKS])


def add_uses(old: GpuUse, new: GpuUse) -> GpuUse:
    """The sum of two stretches of the same GPU."""
    return GpuUse(
        label=new.label,
        measured_s=old.measured_s + new.measured_s,
        busy_s=old.busy_s + new.busy_s,
        used_bytes=highest(old.used_bytes, new.used_bytes),
        own_bytes=highest(old.own_bytes, new.own_bytes),
        throttled_s=old.throttled_s + new.throttled_s,
        throttle_reasons=old.throttle_reasons | new.throttle_reasons,
        throttled_clock_mhz=_throttled_clock_mhz(old, new),
        throttled_temperature_c=highest(old.throttled_temperature_c, new.throttled_temperature_c),
        strangers=max(old.strangers, new.strangers),
        strangers_bytes=max(old.strangers_bytes, new.strangers_bytes),
        strangers_busy_s=old.strangers_busy_s + new.strangers_busy_s,
        healthy_clock_mhz=new.healthy_clock_mhz or old.healthy_clock_mhz,
    )


def _throttled_clock_mhz(*uses: GpuUse) -> int | None:
    """The mean over the time for which the GPU was slowed."""
    known = [(use.throttled_clock_mhz, use.throttled_s) for use in uses if use.throttled_clock_mhz]
    seconds = sum(weight for _, weight in known)
    return round(sum(clock * weight for clock, weight in known) / seconds) if seconds else None
