"""Gathers what all the instruments have measured into windows."""

from ..collectors.gpu import GpuAggregator, Metered
from ..collectors.memory import MemoryWatch
from ..collectors.phases import PhaseTimer
from ..collectors.stacks import Profile
from ..collectors.steps import Counts, Steps
from ..outputs.metrics import Stretch
from ..records.timing import Window
from ..runtime import clock
from ..runtime.guard import Guard
from .watcher import Watcher


class Windows:
    """An instrument that has failed leaves its fields empty."""

    def __init__(
        self,
        guard: Guard,
        started: float,
        timer: PhaseTimer,
        steps: Steps,
        meter: GpuAggregator,
        memory: MemoryWatch,
        profile: Profile,
        watcher: Watcher,
    ) -> None:
        self.warm_up = True
        self.input_seen = True
        self.closed_at = self._started = started
        self.epoch = Stretch()
        self.interim = Stretch()
        self._guard = guard
        self._timer = timer
        self._steps = steps
        self._meter = meter
        self._memory = memory
        self._profile = profile
        self._watcher = watcher

    def close(self, ends_warm_up: bool = False) -> Window:
        run = self._guard.run
        now = clock.now()
        phases = run("step timing", self._timer.take, ends_warm_up) or ()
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
