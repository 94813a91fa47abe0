"""The facade through which an integration tells the monitor what its loop is doing."""

import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any, TypeVar

from .._version import __version__
from ..collectors.light_steps import LightSteps
from ..collectors.outcome import UnknownError, end_entry
from ..collectors.phases import Phase, PhaseContext
from ..collectors.stalls import StallExemption
from ..distributed.job import Job
from ..distributed.job_rank import join
from ..distributed.locator import Locator
from ..engines.base import Engine
from ..hardware.host import usable_cores
from ..outputs.console import Console
from ..outputs.metrics import Metrics
from ..records.base import Mode
from ..records.events import FORMAT, FORMAT_VERSION, Stall, Start, Task
from ..records.findings import Finding, FindingError
from ..records.timing import PhaseKind
from ..reports.report import RunReport
from ..runtime import clock
from ..runtime.guard import Guard, Part
from ..runtime.patches import Patches
from ..runtime.sites import Sources, innermost_code
from .collectors import Collectors
from .epochs import EpochMetrics
from .light_mode import LightMode
from .loggers import LoggerQueue, Loggers
from .options import Options
from .readings import Readings
from .recorder import Recorder
from .repeats import repeats_of_caller
from .reporter import LiveReporter
from .scheduler import Scheduler
from .tracing import StepTracing
from .watcher import Watcher
from .windows import Windows

__all__ = ["PhaseContext", "RunMonitor", "UnknownError"]

_Result = TypeVar("_Result")

_CONCLUDED_WITHIN_S = 10.0


class RunMonitor:
    """Monitors one fit, from its first step to its report. Make it on the training thread.

    An integration calls it in this order:

        start()
        epoch_begin(0)
            with fetching(): ...                 # the loop waits for a batch
            step_begin("train"); step_end()
            with phase("checkpoint"): ...        # any other part of the loop
            validation_begin(); ...; validation_end()
        metrics = epoch_end(); log_epoch()
        finish()

    Once the run is steady, its training steps need only be counted: see `allow_light_mode`.

    No method raises, except an interrupt, and `FindingError` from those that say so.

    Args:
        framework: the `name` of the integration's `Framework`.
        task: the call that runs. Any but "fit" is one epoch, whose steps have the mode "train".
        find_job: gives the distributed job that this process is a rank of, if any.
        on_finish: is given the final report.
    """

    def __init__(
        self,
        *,
        framework: str,
        engine: Engine,
        sources: Sources,
        options: Options,
        guard: Guard,
        on_finish: Callable[[RunReport], None],
        task: Task = "fit",
        find_job: Callable[[], Job | None] = lambda: None,
    ) -> None:
        self._engine = engine
        self._sources = sources
        self._options = options
        self._guard = guard
        self._on_finish = on_finish
        self._started_at = clock.now()
        self._pid = os.getpid()
        self._patches = Patches()
        self._console = Console(options.name)
        self._loggers = LoggerQueue(enabled=options.metrics != "none")
        self._repeats = repeats_of_caller()
        self._open_step: Mode | None = None
        self._loop_is_gone: Callable[[], bool] = lambda: False
        self._finished = False
        self._finishing = threading.RLock()
        self._report: RunReport | None = None

        start = _start_entry(framework, task, engine, options, guard)
        self._job = job = join(find_job, options.fail_on, options.metrics, guard)
        self._recorder = recorder = Recorder(job.identify(start), guard)
        self._reporter = LiveReporter(
            recorder=recorder,
            sources=sources,
            console=self._console,
            logged=self._repeats.logged,
            loggers=self._loggers,
            options=options,
            job=job,
            guard=guard,
        )
        guard.on_failure = self._reporter.log_failure
        if options.output_dir:
            recorder.open(options.output_dir)
        self._collectors = collectors = Collectors(
            options=options,
            engine=engine,
            sources=sources,
            recorder=recorder,
            guard=guard,
            started_at=self._started_at,
        )
        self._phases = collectors.phases
        self._steps = collectors.steps
        self._fetching = PhaseContext(self._phases, self._steps.fetches)
        self._readings = Readings(collectors, recorder)
        self._windows = Windows(collectors, recorder, job, self._started_at)
        self._tracing = StepTracing(collectors, self._windows, guard)
        self._light_steps = collectors.light_steps
        self._light_mode = LightMode(collectors, self._windows, self._tracing, recorder.run, guard)
        self._patches.include(self._light_mode.step_patches)
        self._scheduler = Scheduler(
            options=options,
            collectors=collectors,
            readings=self._readings,
            windows=self._windows,
            tracing=self._tracing,
            light_mode=self._light_mode,
            epochs=EpochMetrics(options, collectors, self._windows, recorder, job, self._loggers),
            reporter=self._reporter,
            job=job,
            guard=guard,
            started_at=self._started_at,
        )
        self._watcher = Watcher(
            collectors=collectors,
            readings=self._readings,
            memory_interval_s=options.sample_interval,
            on_stall=self._on_stall,
            guard=guard,
        )

    # The fit.

    def start(self) -> None:
        """Call it when the weights are where they will train. May raise `FindingError`."""
        collectors = self._collectors
        collectors.start_sampler()
        self._watcher.start()
        collectors.garbage_hook.attach()
        self._readings.read_model(urgent=True)
        locator = Locator(self._phases, self._steps, collectors.stack_reader, collectors.sampler)
        self._job.start(self._reporter, locator, self._phases)
        self._scheduler.start()
        self.expect_steps(self._repeats.steps or math.inf)
        self._raise_if_failing()

    def finish(self, error: BaseException | None = None) -> None:
        """Ends the run, from any thread if there is an `error`.

        Without one, it first closes the one epoch of any task but "fit", and may raise
        `FindingError`.
        """
        if os.getpid() != self._pid:
            return
        if error is None and self.task != "fit":
            self.epoch_end()
            self.log_epoch()
        # The training thread waits for another that is ending the fit, so that it has the report.
        if self._finished and not self.on_training_thread():
            return
        with self._finishing:
            if self._finished:
                return
            self._finished = True
            try:
                failing = self._conclude(error)
            except BaseException as interruption:
                self._abort(error or interruption)
                raise
        if error is None and failing:
            raise FindingError(failing)

    def finish_on(self, error: BaseException) -> None:
        """Ends the fit for an error on its way out of the loop, unless it is the data's end."""
        is_end = isinstance(error, StopIteration) or type(error).__name__ == "OutOfRangeError"
        if self.on_training_thread() and not is_end:
            self.finish(error)

    def finish_when(self, loop_is_gone: Callable[[], bool]) -> None:
        """Has a background thread end the fit if the loop is left with no hook being called."""
        self._loop_is_gone = loop_is_gone
        self._watcher.add_check(lambda: self.finish(UnknownError()) if loop_is_gone() else None)

    def leave_to_parent(self) -> None:
        """Call it in a forked child: the fit and its record are the parent's."""
        self._finished = True
        self._recorder.close()

    def report(self) -> RunReport:
        """Returns the report so far, and changes nothing.

        If the loop is gone, it waits for the final one, which the background thread soon makes.
        """
        if self._guard.copy(lambda failure: None).run(Part.WATCHDOG, self._loop_is_gone):
            self._watcher.join(_CONCLUDED_WITHIN_S)
        return self._report or self._reporter.preview()

    # Epochs.

    def epoch_begin(self, epoch: int) -> None:
        self._light_mode.end_run_of_steps()
        self._scheduler.epoch_begin(epoch)
        self._steps.epoch_begin()

    def epoch_steps_are_over(self) -> None:
        """For an epoch that is closed only later, by when the user may have moved the model."""
        self._light_mode.end_run_of_steps()
        self._scheduler.read_model_for_epoch()

    def epoch_end(self) -> Metrics:
        """Closes the epoch, and returns the metrics for the framework's loggers.

        Call `log_epoch` once they have been handed over.
        """
        self.step_end()
        if not self.in_epoch() or self._finished:
            return {}
        self._pause_steps()
        metrics = self._scheduler.epoch_end()
        return {} if self._options.metrics == "none" else metrics

    def log_epoch(self) -> None:
        """Logs the new findings and the epoch's line. May raise `FindingError`."""
        if not self._finished:
            self._scheduler.log_epoch()
            self._loggers.flush()
            self._raise_if_failing()

    def metrics_so_far(self) -> Metrics:
        """Returns the metrics of the epoch under way. In a job, every rank has to call it."""
        if not self.in_epoch() or self._finished or self._options.metrics == "none":
            return {}
        return self._scheduler.metrics_so_far()

    def metrics_since_last_row(self, tokens: int = 0) -> Metrics:
        """Returns the metrics for a row that the framework logs. In a job, every rank calls it.

        `tokens` are those of the training steps since the last.
        """
        return {} if self._finished else self._scheduler.metrics_since_last_row(tokens)

    def validation_begin(self) -> None:
        self.step_end()
        self._light_mode.end_run_of_steps()
        self._scheduler.validation_begin()
        self._phases.set_mode("validation")
        self._pause_steps()
        self._collectors.step_times.validation_begin()

    def validation_end(self) -> None:
        self.step_end()
        self._phases.set_mode("train")
        self._pause_steps()
        self._collectors.step_times.validation_end()
        self._scheduler.validation_end()

    # Steps.

    def expect_steps(self, steps: float) -> None:
        """Says that the run has at most this many steps of each mode."""
        if 0 < steps < math.inf:
            self._tracing.schedule.expect(int(steps))

    def trace_again(self) -> None:
        """Has the next traceable training step traced, as those so far may have had no work."""
        self._light_mode.stop()
        self._tracing.schedule.trace_from(self._steps.done["train"])
        self._steps.routine = 0

    def step_begin(self, mode: Mode, batch: object = None, traceable: bool = True) -> None:
        """A step that does only part of the work, as in accumulation, is not `traceable`."""
        if self._open_step:
            self.step_end()
        if self._light_steps.is_on:
            self._light_mode.stop()
        self._open_step = mode
        self._steps.begin(mode)
        if self._steps.routine:
            return
        if mode == "train":
            self._collectors.step_times.before_training_step()
        if traceable and not self._finished:
            self._tracing.begin_if_due(mode, batch)
        self._job.step_begin(self._tracing.is_active)

    def step_end(self, batch: object = None, count: int = 1) -> None:
        """`count` is the number of batches in the step. May raise `FindingError`."""
        mode, self._open_step = self._open_step, None
        if mode is None:
            return
        tracing_s = self._tracing.end() if self._tracing.is_active else None
        step = self._steps.end(mode, count)
        if step is None:  # it was routine
            return
        is_ordinary = not self._collectors.suspensions.have_occurred() and (
            self._collectors.step_times.add(step, batch, tracing_s, self._tracing.own_excess_s)
        )
        self._job.step_end()
        self._scheduler.after_step(
            step, traced=tracing_s is not None, is_ordinary=bool(is_ordinary)
        )
        self._loggers.flush()
        self._raise_if_failing()

    def step_abandon(self) -> None:
        """Drops the open step, which found no batch to work on."""
        mode, self._open_step = self._open_step, None
        self._light_mode.stop(within_step=True)
        self._tracing.end(failed=True)
        if mode:
            self._steps.abandon(mode)

    # Light mode.

    def allow_light_mode(self, fetch: Callable[..., object]) -> None:
        """Says that the integration heeds `light_steps`. The function `fetch` gets its batches.

        While they are on, it calls their `count` in place of `fetching`, `step_begin` and
        `step_end`. A job's ranks time their collectives in each step, so they are never on there.
        """
        self._light_mode.is_allowed = not self._job.is_distributed
        self._know_by_code(self._phases.phase("input"), fetch)

    def rule_out_light_mode(self) -> None:
        """Says that the loop has turned out to need its hooks in each step."""
        self._light_mode.rule_out()

    def light_steps(self) -> LightSteps:
        return self._light_steps

    def step_patches(self) -> Patches:
        """Returns a new set of patches, whose wrappers are suspended while light steps are on."""
        patches = Patches()
        self._light_mode.step_patches.include(patches)
        return patches

    def step_phase(self, kind: PhaseKind, name: str, function: object) -> PhaseContext:
        """Like `phase`, for a function of each training step, which light steps do not time."""
        context = self.phase(kind, name=name, code=function)
        self._know_by_code(self._phases.phase(kind, name=name), function)
        return context

    def leave_light_mode(self, failed: bool = False) -> None:
        """Call it when training steps stop, if the integration needs its patches for that."""
        self._light_mode.stop(within_step=failed)
        self._light_mode.end_run_of_steps()

    # Phases and inputs.

    def phase(
        self, kind: PhaseKind, mode: Mode | None = "train", name: str = "", code: object = None
    ) -> PhaseContext:
        """Returns a reusable context that times a part of the loop.

        With no `mode`, it takes the one that the fit is in. `code` is what a finding about it
        points at: the function that runs in it, or the frame that it is called from.
        """
        if isinstance(code, FrameType):
            site = self._guard.run(Part.LOOP_TIMING, self._sources.site_of, code)
        else:
            site = None if code is None else self._sources.definition(code)
        phases = {m: self._phases.phase(kind, mode or m, name, site) for m in self._steps.done}
        return PhaseContext(self._phases, phases)

    def fetching(self) -> PhaseContext:
        """Returns the reusable context for the loop's wait for a batch."""
        return self._fetching

    def add_transfers(self, seconds: float, timed_s: float) -> None:
        """Counts many short uploads in a step as one wait. `timed_s` of it was in their phase."""
        untimed_s = max(seconds - timed_s, 0)
        self._phases.phase("step", self.mode()).seconds -= untimed_s
        transfer = self._phases.phase("transfer", self.mode())
        transfer.seconds += untimed_s
        transfer.waits.add(seconds)

    def describe_input(
        self, mode: Mode, source: Callable[[], object], **known: float | None
    ) -> None:
        """Records the loader that `source` gives. `known` has fields that it may not tell."""
        self._readings.read_pipeline(mode, source, known)

    def input_is_not_timed(self) -> None:
        """Says that batches are fetched out of sight, so the wait for them is unknown."""
        self._windows.input_is_not_timed()

    def excuse_stalls_while(self, applies: Callable[[], bool]) -> None:
        """For work that rightly finishes no step. `applies` is called on a background thread."""
        exemption = StallExemption(
            applies=applies,
            timeout=self._options.stall_timeout,
            timer=self._phases,
            steps=self._steps,
            reader=self._collectors.stack_reader,
            sampler=self._collectors.sampler,
        )
        self._watcher.add_check(exemption.check)

    # For the integration's own code.

    def patches(self) -> Patches:
        """Returns a new set of patches, which is undone when the fit ends if not sooner."""
        patches = Patches()
        self._patches.include(patches)
        return patches

    def attempt(
        self, part: Hashable, function: Callable[..., _Result], /, *args: Any
    ) -> _Result | None:
        """Calls `function`. If it raises, `part` is turned off, and gives None from then on."""
        return self._guard.run(part, function, *args)

    def clean_up(self, part: Hashable, function: Callable[..., object], /, *args: Any) -> None:
        """Like `attempt`, but also if `part` is off."""
        self._guard.always(part, function, *args)

    def warn(self, text: str) -> None:
        """Logs a warning that is no finding."""
        self._console.log(text, logging.WARNING)

    def send_to(self, loggers: Loggers) -> None:
        """Has the interim metrics, the findings and the verdict given to `loggers`."""
        self._loggers.loggers = self._guard.protect(Part.LOGGERS, loggers)

    def log_within(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        """Has each line logged within `context()`, which keeps a progress bar whole."""
        self._console.make_room = context

    # Where the fit is.

    @property
    def task(self) -> Task:
        return self._recorder.run.start.task

    def is_running(self) -> bool:
        return not self._finished

    def on_training_thread(self) -> bool:
        return threading.get_ident() == self._phases.thread

    def on_gpu(self) -> bool:
        return self._recorder.run.on_gpu

    def gpu_has_work(self) -> bool:
        """Whether the GPU is known to have work queued."""
        return self._guard.run(Part.STEP_TIMING, self._phases.stream.is_idle) is False

    def in_epoch(self) -> bool:
        return self._scheduler.epoch is not None

    def in_phase(self) -> bool:
        """Whether the training thread is within a phase from `phase` or `fetching`."""
        if self._light_steps.is_on and self._phases.locate().kind != "step":
            return True
        return self._phases.is_nested

    def mode(self) -> Mode:
        return self._phases.mode

    def steps_done(self, mode: Mode) -> int:
        return self._steps.done[mode]

    def batches_done(self) -> int:
        """The batches of training so far, which are more than its steps if those are fused."""
        return self._steps.batches

    def _know_by_code(self, phase: Phase, function: object) -> None:
        if code := innermost_code(function):
            self._phases.know_by_code(phase, code)
        else:  # a pause in it could not be told from one in the step
            self.rule_out_light_mode()

    def _pause_steps(self) -> None:
        self._light_mode.end_run_of_steps()
        self._collectors.step_times.pause()
        self._steps.pause()

    def _on_stall(self, stall: Stall) -> None:
        self._recorder.add(stall)
        self._job.stalled(stall)
        self._reporter.run_rules()

    def _raise_if_failing(self) -> None:
        if not self._finished and (failing := self._job.failing(self._reporter.failing)):
            error = FindingError(failing)
            self.finish(error)
            raise error

    def _conclude(self, error: BaseException | None) -> list[Finding]:
        """Stops everything, and logs the verdict. Returns the findings that fail the fit."""
        self._tracing.end(failed=True)
        self._open_step = None
        self._guard.always(Part.LAST_READINGS, self._scheduler.finish, error is not None)
        self._stop_observing()
        if pooled := self._guard.run(Part.EARLIER_RUNS, self._repeats.pool.add, self._recorder.run):
            self._recorder.add(pooled)
        self._guard.always(Part.LAST_READINGS, self._record_end, error)
        self._job.gather()
        self._report = self._reporter.close()
        failing = self._job.close(self._reporter.failing)
        self._loggers.close()
        self._on_finish(self._report)
        return failing

    def _abort(self, error: BaseException) -> None:
        """Does the rest of a `_conclude` that was interrupted, and waits for no reading or rank."""
        self._open_step = None
        try:
            self._stop_observing()
        finally:
            self._job.stop()
        self._guard.always(Part.LAST_READINGS, self._record_end, error)
        self._report = self._report or self._reporter.close()
        self._on_finish(self._report)

    def _stop_observing(self) -> None:
        """Stops the threads, and undoes every hook and patch. It may run twice.

        An interrupt in one of these does not keep the others from running.
        """
        collectors = self._collectors
        stops: Sequence[Callable[[], None]] = (
            self._watcher.stop,
            self._light_mode.stop,
            collectors.sampler.stop,
            collectors.estimator.close,
            collectors.garbage_hook.close,
            collectors.garbage.close,
            collectors.gpu_waits.close,
            collectors.step_times.close,
            self._patches.undo,
            self._tracing.close,
            self._engine.close,
        )
        with ExitStack() as stack:
            for stop in reversed(stops):
                stack.callback(self._guard.always, Part.CLEAN_UP, stop)

    def _record_end(self, error: BaseException | None) -> None:
        end_s = round(clock.now() - self._started_at, 4)
        out_of_memory = None if error is None else self._collectors.read_out_of_memory(error)
        self._repeats.run_ended(end_s, self._steps.done["train"])
        self._recorder.add(end_entry(end_s, error, out_of_memory))


def _start_entry(
    framework: str, task: Task, engine: Engine, options: Options, guard: Guard
) -> Start:
    return Start(
        format=FORMAT,
        version=FORMAT_VERSION,
        package_version=__version__,
        run_id=secrets.token_hex(4),
        started_at=time.time(),
        adapter=framework,
        engine=engine.name,
        ignore=options.ignore,
        cores=guard.run(Part.CORE_COUNT, usable_cores),
        machine_cores=os.cpu_count(),
        name=options.name,
        task=task,
    )
