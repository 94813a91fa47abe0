"""All that measures one fit, wired together, and started and stopped together."""

from collections.abc import Callable
from contextlib import ExitStack

from ..hardware.sampler import Sampler
from ..probes.engine import Engine
from ..probes.sites import Sources
from ..probes.stacks import Stacks
from ..records.events import Stall
from .clock import TIMING, Clock
from .evidence import Evidence
from .guard import Guard
from .journal import Journal
from .memory import MemoryWatch
from .meter import Meter
from .options import Options
from .profile import Profile
from .steps import Steps
from .tracing import Tracing
from .watchdog import Watchdog
from .watcher import Watcher
from .windows import Windows


class Instruments:
    """`started` is when the fit began, on `perf_counter`'s clock."""

    def __init__(
        self,
        options: Options,
        engine: Engine,
        sources: Sources,
        journal: Journal,
        clock: Clock,
        guard: Guard,
        started: float,
        on_stall: Callable[[Stall], None],
    ) -> None:
        self.engine, self.clock, self.started, self._guard = engine, clock, started, guard
        self.steps = steps = Steps(
            clock, guard, lambda *step: guard.run("the compile check", engine.compiled, *step)
        )
        self.sampler = sampler = Sampler(
            options.sample_interval,
            options.metrics == "all",
            lambda error: guard.fail("GPU readings", error),
        )
        self.evidence = Evidence(engine, sampler, journal, guard)
        self.memory = memory = MemoryWatch(engine.allocator)
        self.tracing = Tracing(engine if options.trace_ops else None, journal, memory, guard)
        self.tracing.card_bytes = sampler.used_bytes
        self.stacks = Stacks(clock.thread, sources, self.tracing.tracer)
        self.profile = profile = Profile(clock, self.stacks)
        self.meter = Meter(sampler, started)
        watchdog = Watchdog(options.stall_timeout, clock, steps, self.stacks, sampler)
        self.watcher = Watcher(
            guard, options.sample_interval, clock, sampler, memory, profile, watchdog, on_stall
        )
        self.windows = Windows(
            guard, started, clock, steps, self.meter, memory, profile, self.watcher
        )

    def start(self) -> None:
        self._guard.run("GPU readings", self.sampler.start)
        self._guard.run("the watchdog", self.watcher.start)
        self._guard.run(TIMING, self.clock.watch_collections)

    def stop(self, undo_patches: Callable[[], None]) -> None:
        """It may run twice. An interrupt in one part does not keep the others from stopping."""
        stops = (self.watcher.stop, self.sampler.stop, self.clock.close, self.steps.close,
                 undo_patches, self.tracing.close, self.engine.close)  # fmt: skip
        with ExitStack() as stack:
            for stop in reversed(stops):
                stack.callback(self._guard.always, "clean-up", stop)
