"""One fit, from its first step to its report. Adapters call this and nothing below it."""

import math
import os
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from .._version import __version__
from ..collectors.phase_context import PhaseContext
from ..collectors.phases import TIMING, PhaseTimer
from ..distributed.locator import Locator
from ..distributed.member import join
from ..engines.base import Engine
from ..hardware.host import usable_cores
from ..outputs.metrics import Metrics
from ..records.base import Mode, Site
from ..records.encoding import encodable
from ..records.events import FORMAT, FORMAT_VERSION, Stall, Start
from ..records.findings import Finding, FindingError
from ..records.setup import Pipeline
from ..records.timing import PhaseKind
from ..reports.report import RunReport
from ..runtime import clock
from ..runtime.guard import Guard
from ..runtime.patches import Patches
from ..runtime.sites import Sources
from .collectors import Instruments
from .options import Options
from .recorder import Recorder
from .scheduler import Checks


def is_end_of_data(error: BaseException) -> bool:
    """Whether it only says that there are no more batches."""
    return isinstance(error, StopIteration) or type(error).__name__ == "OutOfRangeError"


class RunMonitor:
    """No method raises, except an interrupt, and `FindingError` from those that say so."""

    def __init__(
        self,
        options: Options,
        adapter: str,
        engine: Engine,
        sources: Sources,
        guard: Guard,
        on_finish: Callable[[RunReport], None],
    ) -> None:
        self.guard = guard
        self.options = options
        self.sources = sources
        self.patches = Patches()  # undone when the fit ends
        self.finished = False
        self.cancel_in_child: Callable[[], object] = lambda: None  # from `undo_in_child`
        self.engine = engine
        self._on_finish = on_finish
        self._started = clock.now()
        self._pid = os.getpid()
        start = Start(
            FORMAT,
            FORMAT_VERSION,
            __version__,
            secrets.token_hex(4),
            time.time(),
            adapter,
            engine.name,
            options.ignore,
            guard.run("the core count", usable_cores),
            os.cpu_count(),
        )
        self.timer = PhaseTimer(sources, guard)
        self._team = join(engine, options, self.timer, guard)
        self._stopwatch = self._team.stopwatch
        self.journal = Recorder(self._team.stamp(start), options, guard, self._team)
        self._kit = kit = Instruments(
            options, engine, sources, self.journal, self.timer, guard, self._started, self._stalled
        )
        self.steps = kit.steps
        self.stacks = kit.stacks
        self.watcher = kit.watcher
        self.windows = kit.windows
        self._tracing = kit.tracing
        self._profile = kit.profile
        self.fetching = PhaseContext(self.timer, self.steps.fetches)
        self._checks = Checks(options, self.journal, kit, guard)
        self._mode: Mode | None = None  # of the step that is open
        self._traced = False
        self._finishing = threading.RLock()
        self._report: RunReport | None = None

    def start(self) -> None:
        """Call when the weights are where they will train. May raise `FindingError`."""
        self._kit.start()
        self._checks.read_first()
        locator = Locator(self.timer, self.steps, self.stacks, self._kit.sampler)
        self._team.start(self.journal, locator)
        self._checks.review_first()
        self._raise_if_failing()

    def timed(
        self, kind: PhaseKind, mode: Mode | None = "train", name: str = "", site: Site | None = None
    ) -> PhaseContext:
        """A context for a part of the loop. With no `mode` it takes the one that the fit is in."""
        modes = {m: self.timer.phase(kind, mode or m, name, site) for m in self.steps.done}
        return PhaseContext(self.timer, modes)

    def describe_input(
        self, mode: Mode, source: Callable[[], object], **known: float | None
    ) -> None:
        """`source` gives the user's loader. `known` fills in fields that it does not tell."""

        def read() -> Pipeline:
            told = self.engine.pipeline(mode, source())
            finite = {k: int(v) for k, v in known.items() if v and v < math.inf}
            missing = {k: v for k, v in finite.items() if getattr(told, k) is None}
            return encodable(replace(told, **missing))

        pipeline = self.guard.run("the input pipeline check", read)
        if pipeline and pipeline != self.journal.run.pipelines.get(mode):
            self.journal.add(pipeline)
            self.watcher.has_workers |= bool(pipeline.workers and pipeline.processes)

    def expect_steps(self, steps: int) -> None:
        """The fit is cut to this many steps of each mode."""
        self._tracing.schedule.expect(steps)

    def epoch_begin(self, epoch: int) -> None:
        self._checks.epoch_begin(epoch)
        self.guard.run(TIMING, self.steps.epoch_begin)

    def step_begin(self, mode: Mode, batch: object = None, traceable: bool = True) -> None:
        """`traceable` is False for a step that does only a part of the work, as in accumulation."""
        if self._mode:
            self.step_end()
        self._mode = mode
        tracing = self._tracing
        self.steps.begin(mode)
        if self.steps.routine:
            return
        due = self.steps.done[mode] >= tracing.schedule.due[mode]
        if (due or mode in tracing.tracer.wanted) and traceable and not self.finished:
            self._profile.paused = True
            self._traced = tracing.begin(mode, batch)
            self._profile.paused = self._traced or self.windows.warm_up
        if self._stopwatch:
            self._stopwatch.step_begin(self._traced)

    def step_end(self, batch: object = None, count: int = 1) -> None:
        """`count` is the number of batches in the step. May raise `FindingError`."""
        mode, traced, self._mode = self._mode, self._traced, None
        if mode is None:
            return
        if traced:
            self._end_trace()
        if not self.steps.end(mode, batch, traced, count):
            self._after_step(mode, traced)

    def step_abandon(self) -> None:
        """The open step found no batch to work on."""
        mode, self._mode = self._mode, None
        if self._traced:
            self._end_trace(failed=True)
        if mode:
            self.guard.run(TIMING, self.steps.abandon, mode)

    def validation_begin(self) -> None:
        self.step_end()
        pipeline = self.journal.run.pipelines.get("validation")
        batches = (pipeline and pipeline.batches) or 1  # if it is not known, there may be no second
        self._tracing.schedule.validation_begin(self.steps.done["validation"], batches)
        self._checks.validation_begin()
        self.timer.mode = "validation"
        self.guard.run(TIMING, self.steps.validation_begin)

    def validation_end(self) -> None:
        self.step_end()
        self.timer.mode = "train"
        self.guard.run(TIMING, self.steps.validation_end)
        self._checks.validation_end()

    def steps_are_over(self) -> None:
        """The epoch is closed only later, by when the user may have moved the model away."""
        self.guard.run("periodic checks", self._checks.read_for_the_epoch)

    @property
    def in_epoch(self) -> bool:
        return self._checks.epoch is not None

    def epoch_end(self) -> Metrics:
        """The epoch's final figures, as far as they go to loggers. Then call `say_epoch`."""
        self.step_end()
        epoch, self._checks.epoch = self._checks.epoch, None
        if epoch is None or self.finished:
            return {}
        self.guard.run(TIMING, self.steps.pause)
        metrics = self.guard.run("epoch figures", self._checks.close_epoch, epoch) or {}
        return {} if self.options.metrics == "none" else metrics

    def say_epoch(self) -> None:
        """May raise `FindingError`."""
        if not self.finished:
            self._checks.say_epoch()
            self._raise_if_failing()

    def report(self) -> RunReport:
        """The report so far."""
        return self.journal.report()

    def finish(self, error: BaseException | None = None) -> None:
        """End the fit, from any thread. Without an `error`, it may raise `FindingError`."""
        # The training thread waits for another that is ending the fit, so that it has the report.
        waits = threading.get_ident() == self.timer.thread
        if os.getpid() != self._pid or (self.finished and not waits):
            return
        with self._finishing:
            if self.finished:
                return
            self.finished = True
            try:
                failing = self._conclude(error)
            except BaseException as interruption:
                self._abort(error or interruption)
                raise
            finally:
                self.cancel_in_child()
        if error is None and failing:
            raise FindingError(failing)

    def disown(self) -> None:
        """Call in a forked child: the fit and its record are the parent's."""
        self.finished = True
        self.journal.close_file()

    def end_on(self, error: BaseException) -> None:
        """End the fit for an error on its way out of the loop, unless it is the data's end."""
        if threading.get_ident() == self.timer.thread and not is_end_of_data(error):
            self.finish(error)

    def ending(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For `Patches.wrap`, where the framework has no hook for an exception."""
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            self.end_on(error)
            raise

    def _conclude(self, error: BaseException | None) -> list[Finding]:
        """Returns the findings that fail the fit."""
        if self._traced:
            self._end_trace(failed=True)
        self._mode = None
        self.guard.always("the last readings", self._checks.read_last)
        self._kit.stop(self.patches.undo)
        self._record_end(error)
        self._team.gather()
        self._report = self.journal.close()
        failing = self._team.close(self.journal.failing)
        self._on_finish(self._report)
        return failing

    def _abort(self, error: BaseException) -> None:
        """`_conclude` was interrupted. Do the rest of it, but wait for no reading and no rank."""
        self._traced = False
        self._mode = None
        try:
            self._kit.stop(self.patches.undo)
        finally:
            self._team.stop()
        self._record_end(error)
        self._on_finish(self._report or self.journal.close())

    def _record_end(self, error: BaseException | None) -> None:
        end_s = round(clock.now() - self._started, 4)
        kit = self._kit
        self.guard.always(
            "the last readings", kit.evidence.end, end_s, error, kit.memory.latest, self.sources
        )

    def _after_step(self, mode: Mode, traced: bool) -> None:
        if self._stopwatch:
            self._stopwatch.step_end()
            if self._team.must_stop():
                self._raise_if_failing()
        checks = self._checks
        tracing = self._tracing
        steps = self.steps
        now = steps.progress_at
        done = steps.done[mode]
        if now >= checks.tick_at or done >= checks.memory_step[mode] or traced:
            self.guard.run("periodic checks", checks.tick, mode, now)
            self._raise_if_failing()
        if mode == "train" and not self._stopwatch and mode not in tracing.tracer.wanted:
            due = min(tracing.schedule.due[mode], checks.memory_step[mode] - 1)
            steps.expect_routine(due - done, checks.tick_at)

    def _end_trace(self, failed: bool = False) -> None:
        self._traced = False
        self._checks.news = True
        self.steps.tracing_s = self._tracing.end(failed)
        self._profile.resume(self.windows.warm_up)

    def _stalled(self, stall: Stall) -> None:
        self.journal.add(stall)
        self._team.stalled(stall)
        self.journal.review()
        self._checks.tick_at = 0

    def _raise_if_failing(self) -> None:
        if not self.finished and (failing := self._team.failing(self.journal.failing)):
            error = FindingError(failing)
            self.finish(error)
            raise error
