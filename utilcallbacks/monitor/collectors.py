"""Makes a fit's collectors, and registers each with the guard. This is the only place that does."""

from functools import partial

from ..collectors.estimate import UtilizationEstimator
from ..collectors.garbage import CollectionTimer
from ..collectors.gpu import GpuAggregator
from ..collectors.gpu_waits import GpuWaitTimer
from ..collectors.host_ram import RamCollector
from ..collectors.light_steps import LightSteps
from ..collectors.loader import LoaderCollector
from ..collectors.memory import MemoryCollector
from ..collectors.memory_growth import GrowthReadings
from ..collectors.ops import OpCollector
from ..collectors.outcome import read_out_of_memory
from ..collectors.phases import PhaseTimer
from ..collectors.pipelines import read_pipeline
from ..collectors.placement import PlacementCollector
from ..collectors.stack_places import StackReader
from ..collectors.stacks import StackCollector
from ..collectors.stalls import StallDetector
from ..collectors.step_times import StepTimer
from ..collectors.steps import StepCounter
from ..collectors.suspension import Suspensions
from ..engines.base import Engine, ResetListener, Tracer
from ..hardware.host import ProcessUse
from ..hardware.sampler import GpuSampler
from ..records.base import Mode
from ..records.setup import Compile
from ..runtime.garbage import FullCollections
from ..runtime.guard import Guard, Part
from ..runtime.sites import Sources
from .options import Options
from .recorder import Recorder


class Collectors:
    """The collectors of one fit, by name.

    Callers need no guard of their own. What has failed gives None, and a function named `read_...`
    is a collector with no state. The few that are not guarded here do only arithmetic.
    """

    def __init__(
        self,
        *,
        options: Options,
        engine: Engine,
        sources: Sources,
        recorder: Recorder,
        guard: Guard,
        started_at: float,
    ) -> None:
        protect = guard.protect
        wrap = guard.wrap

        # The model and the framework.
        self.placement = protect(Part.PLACEMENT, PlacementCollector(engine))
        self.read_devices = wrap(Part.DEVICE_IDENTITY, engine.devices)
        self.read_settings = wrap(Part.SETTINGS, engine.settings)
        self.read_build = wrap(Part.BUILD, engine.build)
        self.read_pipeline = wrap(Part.PIPELINE, partial(read_pipeline, engine))

        # Time.
        self.read_stream = wrap(Part.STEP_TIMING, engine.stream)
        self.gpu_waits = protect(Part.STEP_TIMING, GpuWaitTimer())
        self.phases = PhaseTimer(self.gpu_waits)
        self.take_phases = wrap(Part.STEP_TIMING, self.phases.take)
        self.steps = StepCounter(self.phases)
        self.light_steps = LightSteps(self.steps, self.phases)
        self.complete_window = wrap(Part.LIGHT_MODE, self.light_steps.complete)
        self._read_compiled = wrap(Part.COMPILES, engine.compiled)
        step_times = StepTimer(self.steps, self.phases, self._check_for_set_up)
        self.step_times = protect(Part.STEP_TIMING, step_times)
        self.garbage = protect(
            Part.STEP_TIMING, CollectionTimer(self.phases, self.gpu_waits, sources)
        )
        self.garbage_hook = protect(
            Part.STEP_TIMING, FullCollections(self.garbage.on_start, self.garbage.on_stop)
        )
        self.suspensions = Suspensions()
        self.loader = protect(Part.LOADER_READINGS, LoaderCollector(self.phases))

        # Memory.
        memory = MemoryCollector(engine.allocator, self._window_has_a_step)
        self.memory = protect(Part.MEMORY_READINGS, memory)
        self.memory.start_from(engine.peak_counters)
        resets = ResetListener(self.memory.before_reset, self.memory.after_reset)
        self.watch_resets = wrap(Part.MEMORY_READINGS, partial(engine.watch_resets, resets))
        self.ram = protect(Part.HOST_READINGS, RamCollector(self.steps.done))
        self.growth = GrowthReadings(self.memory.read, self.ram.read)
        self.read_out_of_memory = wrap(
            Part.MEMORY_READINGS, partial(read_out_of_memory, engine, self.memory, sources)
        )

        # Ops. With `trace_ops` off, or if the engine has no tracer, it is one that sees nothing.
        tracer = wrap(Part.OP_TRACING, engine.tracer)() if options.trace_ops else None
        self.tracer = tracer or Tracer()
        self.tracer.on_peak = self.memory.publish
        self.tracer.on_level = self.memory.note_level

        # The training thread's stack.
        self.stack_reader = StackReader(self.phases.thread, sources, self.tracer)
        stacks = StackCollector(self.phases, self.stack_reader)
        self.stacks = protect(Part.STACK_SAMPLING, stacks)
        self.stack_sampler = protect(Part.STACK_SAMPLING, stacks.sampler)

        # The hardware. Threads report a failure through a callback.
        estimator = UtilizationEstimator(
            recorder.run,
            self.phases,
            self.stack_reader,
            on_error=partial(guard.fail, Part.UTILIZATION_ESTIMATE),
        )
        self.estimator = protect(Part.UTILIZATION_ESTIMATE, estimator)
        self.sampler = GpuSampler(
            interval=options.sample_interval,
            detailed=options.metrics == "all",
            on_error=partial(guard.fail, Part.GPU_READINGS),
            on_woken=self.stack_sampler.look_if_overdue,
            # A graph that is in the queue may be waiting for its host ops.
            on_read=self.estimator.follow if recorder.run.engine.is_eager else lambda _: None,
            step=lambda: self.phases.boundaries,
        )
        self.start_sampler = wrap(Part.GPU_READINGS, self.sampler.start)
        self.watch_gpus = wrap(Part.GPU_READINGS, self.sampler.watch)
        self.gpu = protect(Part.GPU_READINGS, GpuAggregator(self.sampler, started_at, estimator))
        self.host = protect(Part.HOST_READINGS, ProcessUse())

        # What goes by all of these.
        ops = OpCollector(
            self.tracer,
            recorder.run,
            recorder.add,
            memory=self.memory,
            read_placement=wrap(Part.PLACEMENT, engine.placement),
            gpu_used_bytes=self.sampler.used_bytes,
            steps_done=self.steps.done,
        )
        self.ops = protect(Part.OP_TRACING, ops)
        stalls = StallDetector(
            options.stall_timeout, self.phases, self.steps, self.stack_reader, self.sampler
        )
        self.stalls = protect(Part.WATCHDOG, stalls)

    def _window_has_a_step(self) -> bool:
        """Whether a step has begun since the last window closed, which took the phases' times."""
        phases = (self.phases.undivided, *(own.in_step for own in self.steps.of.values()))
        return any(phase is self.phases.current or phase.seconds for phase in phases)

    def _check_for_set_up(self, mode: Mode, batch: object) -> Compile | None:
        """Asks what a first or slow step compiled. Neither its time nor its peak is then steady."""
        compiled = self._read_compiled(mode, batch)
        self.memory.after_step(mode, compiled is not None)
        return compiled
