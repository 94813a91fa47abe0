"""All that measures one fit, wired together, and started and stopped together."""

from collections.abc import Callable
from contextlib import ExitStack

from ..collectors.gpu import GpuAggregator
from ..collectors.memory import MemoryWatch
from ..collectors.ops import Tracing
from ..collectors.phases import TIMING, PhaseTimer
from ..collectors.placement import Evidence
from ..collectors.stack_places import Stacks
from ..collectors.stacks import Profile
from ..collectors.stalls import Watchdog
from ..collectors.steps import Steps
from ..engines.base import Engine
from ..hardware.sampler import GpuSampler
from ..records.events import Stall
from ..runtime.guard import Guard
from ..runtime.sites import Sources
from .options import Options
from .recorder import Recorder
from .watcher import Watcher
from .windows import Windows


class Instruments:
    """`started` is when the fit began, on `perf_counter`'s clock."""

    def __init__(
        self,
        options: Options,
        engine: Engine,
        sources: Sources,
        journal: Recorder,
        timer: PhaseTimer,
        guard: Guard,
        started: float,
        on_stall: Callable[[Stall], None],
    ) -> None:
        self.engine = engine
        self.timer = timer
        self.started = started
        self._guard = guard
        self.steps = steps = Steps(
            timer, guard, lambda *step: guard.run("the compile check", engine.compiled, *step)
        )
        self.sampler = sampler = GpuSampler(
            options.sample_interval,
            options.metrics == "all",
            lambda error: guard.fail("GPU readings", error),
        )
        self.evidence = Evidence(engine, sampler, journal, guard)
        self.memory = memory = MemoryWatch(engine.allocator)
        self.tracing = Tracing(engine if options.trace_ops else None, journal, memory, guard)
        self.tracing.card_bytes = sampler.used_bytes
        self.stacks = Stacks(timer.thread, sources, self.tracing.tracer)
        self.profile = profile = Profile(timer, self.stacks)
        self.meter = GpuAggregator(sampler, started)
        watchdog = Watchdog(options.stall_timeout, timer, steps, self.stacks, sampler)
        self.watcher = Watcher(
            guard, options.sample_interval, timer, sampler, memory, profile, watchdog, on_stall
        )
        self.windows = Windows(
            guard, started, timer, steps, self.meter, memory, profile, self.watcher
        )

    def start(self) -> None:
        self._guard.run("GPU readings", self.sampler.start)
        self._guard.run("the watchdog", self.watcher.start)
        self._guard.run(TIMING, self.timer.watch_collections)

    def stop(self, undo_patches: Callable[[], None]) -> None:
        """It may run twice. An interrupt in one part does not keep the others from stopping."""
        stops = (
            self.watcher.stop,
            self.sampler.stop,
            self.timer.close,
            self.steps.close,
            undo_patches,
            self.tracing.close,
            self.engine.close,
        )
        with ExitStack() as stack:
            for stop in reversed(stops):
                stack.callback(self._guard.always, "clean-up", stop)
