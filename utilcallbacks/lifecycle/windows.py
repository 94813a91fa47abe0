"""Gathers what all the instruments have measured into windows."""

from time import perf_counter

from ..outputs.metrics import Stretch
from ..records.timing import Window
from .clock import Clock
from .guard import Guard
from .memory import MemoryWatch
from .meter import Meter, Metered
from .profile import Profile
from .steps import Counts, Steps
from .watcher import Watcher


class Windows:
    """An instrument that has failed leaves its fields empty."""

    def __init__(
        self,
        guard: Guard,
        started: float,
        clock: Clock,
        steps: Steps,
        meter: Meter,
        memory: MemoryWatch,
        profile: Profile,
        watcher: Watcher,
    ) -> None:
        self.warm_up = True
        self.input_seen = True
        self.closed_at = self._started = started
        self.epoch, self.interim = Stretch(), Stretch()
        self._guard, self._clock, self._steps, self._meter = guard, clock, steps, meter
        self._memory, self._profile, self._watcher = memory, profile, watcher

    def close(self, ends_warm_up: bool = False) -> Window:
        run, now = self._guard.run, perf_counter()
        phases = run("step timing", self._clock.take, ends_warm_up) or ()
        counts = run("step timing", self._steps.take, ends_warm_up) or Counts()
        allocator, peak, points = run("memory readings", self._memory.take) or (None, None, ())
        stacks, unsampled_s = run("stack sampling", self._profile.take) or ((), 0.0)
        metered = run("GPU readings", self._meter.window, now, counts.set_aside, peak)
        measured_s, busy_s, cards, moments = metered or Metered(0, 0, (), ())
        aside_s = sum(aside.last - aside.first for aside in counts.set_aside)
        window = Window(
            end_s=round(now - self._started, 4),
            seconds=round(max(now - self.closed_at - aside_s, 0), 6),
            warm_up=self.warm_up,
            steps=counts.steps,
            epoch_starts=counts.epoch_starts,
            timed_steps=counts.timed_steps,
            timed_s=round(counts.timed_s, 6),
            validations=counts.validations,
            validation_s=round(counts.validation_s, 6),
            traced_s=round(counts.traced_s, 6),
            compiles=tuple(counts.compiles.values()),
            phases=phases,
            input_seen=self.input_seen,
            stacks=stacks,
            unsampled_s=round(unsampled_s, 4),
            queue_seen=self._profile.queue_seen,
            syncs_seen=self._profile.syncs_seen,
            measured_s=measured_s,
            busy_s=busy_s,
            cards=cards,
            allocator=allocator,
            peak_bytes=peak,
            after_steps=points,
            loader=self._watcher.take_load(),
            moments=moments,
        )
        self.closed_at = now
        self.epoch.add(window)
        self.interim.add(window)
        if ends_warm_up:
            self.warm_up = False
            self._meter.steady_from(now)
        return window
