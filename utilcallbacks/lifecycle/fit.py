"""One fit, from its first step to its report. Adapters call this and nothing below it."""

import math
import os
import secrets
import threading
import time
from collections.abc import Callable
from time import perf_counter

from msgspec.structs import replace

from .._version import __version__
from ..hardware.host import usable_cores
from ..hardware.sampler import Sampler
from ..outputs.metrics import Metrics
from ..probes.engine import Engine
from ..probes.patches import Patches
from ..probes.sites import Sources
from ..probes.stacks import Stacks
from ..records.base import Mode, Site
from ..records.events import FORMAT, FORMAT_VERSION, Stall, Start
from ..records.findings import FindingError
from ..records.setup import Pipeline
from ..records.thresholds import LIMITS
from ..records.timing import PhaseKind, Window
from ..reports.report import RunReport
from .clock import TIMING, Clock
from .epochs import Epochs
from .evidence import Evidence
from .guard import Guard
from .job.locator import Locator
from .job.member import join
from .journal import Journal
from .memory import MemoryWatch
from .meter import Meter
from .options import Options
from .profile import Profile
from .steps import Steps
from .timed import Timed
from .tracing import Tracing
from .watchdog import Watchdog
from .watcher import Watcher
from .windows import Windows

_TICK_S = 0.25
_FIRST_CHECK_S, _LONGEST_CHECK_S = 0.5, 30.0
# Before the first step the driver has a moment to answer, so that the first line is complete.
_FIRST_ANSWER_S = 0.1
_OVERDUE_S = 5.0
_LAST_ANSWER_S = 2.0
_CLOSELY_WATCHED_EPOCHS = 10


class Fit:
    """No method raises, except `FindingError` from those that say so."""

    def __init__(
        self,
        options: Options,
        adapter: str,
        engine: Engine,
        sources: Sources,
        guard: Guard,
        on_finish: Callable[[RunReport], None],
    ) -> None:
        self.guard, self.options, self.sources = guard, options, sources
        self.patches = Patches()  # undone when the fit ends
        self.finished = False
        self.engine, self._on_finish = engine, on_finish
        self._started, self._pid = perf_counter(), os.getpid()
        start = Start(
            FORMAT, FORMAT_VERSION, __version__, secrets.token_hex(4), time.time(), adapter,
            engine.name, options.ignore, guard.run("the core count", usable_cores), os.cpu_count(),
        )  # fmt: skip
        self.clock = Clock(sources)
        self._team = join(engine, options, self.clock, guard)
        self._stopwatch = self._team.stopwatch
        self.journal = Journal(self._team.stamp(start), options, guard, self._team)
        self.steps = Steps(
            self.clock, lambda *step: guard.run("the compile check", engine.compiled, *step)
        )
        self.fetching = Timed(self.clock, guard, lambda: self.steps.fetch)
        self._sampler = Sampler(
            options.sample_interval,
            options.metrics == "all",
            lambda e: guard.fail("GPU readings", e),
        )
        self._evidence = Evidence(engine, self._sampler, self.journal, guard)
        self._memory = MemoryWatch(engine.allocator)
        self._tracing = Tracing(
            engine if options.trace_ops else None, self.journal, self._memory, guard
        )
        self._tracing.card_bytes = self._sampler.used_bytes
        self.stacks = Stacks(self.clock.thread, sources, self._tracing.tracer)
        self._profile = Profile(self.clock, self.stacks)
        self._meter = Meter(self._sampler, self._started)
        watchdog = Watchdog(
            options.stall_timeout, self.clock, self.steps, self.stacks, self._sampler
        )
        self.watcher = Watcher(
            guard, options.sample_interval, self.clock, self._sampler, self._memory, self._profile,
            watchdog, self._stalled,
        )  # fmt: skip
        self.windows = Windows(
            guard, self._started, self.clock, self.steps, self._meter, self._memory, self._profile,
            self.watcher,
        )  # fmt: skip
        self._epochs = Epochs(options, self.journal, self.windows, self._meter, guard)
        self._mode: Mode | None = None  # of the step that is open
        self._traced = self._news = self._reviews_epoch = False
        self._epoch: int | None = None
        self._reviewed_at = self._started
        self._tick_at = self._memory_step = self._epoch_first_step = 0.0
        self._finishing = threading.Lock()

    def start(self) -> None:
        """Call when the weights are where they will train. May raise `FindingError`."""
        self.guard.run("GPU readings", self._sampler.start)
        self.guard.run("the watchdog", self.watcher.start)
        self.guard.run(TIMING, self.clock.watch_collections, self.guard)
        self._read_model(urgent=True)
        self._team.start(self.journal, Locator(self.clock, self.steps, self.stacks, self._sampler))
        answer = self._sampler.reading if self._evidence.devices else self._sampler.surveyed
        answer.wait(_FIRST_ANSWER_S)
        self._review()
        self._raise_if_failing()

    def timed(
        self, kind: PhaseKind, mode: Mode | None = "train", name: str = "", site: Site | None = None
    ) -> Timed:
        """A context for a part of the loop. With no `mode` it takes the one that the fit is in."""
        modes = {m: self.clock.phase(kind, mode or m, name, site) for m in self.steps.done}
        return Timed(self.clock, self.guard, lambda: modes[self.steps.mode])

    def describe_input(self, mode: Mode, source: Callable[[], object], **known: int | None) -> None:
        """`source` gives the user's loader. `known` fills in fields that it does not tell."""

        def read() -> Pipeline:
            told = self.engine.pipeline(mode, source())
            missing = {k: int(v) for k, v in known.items() if v and getattr(told, k) is None}
            return replace(told, **missing)

        pipeline = self.guard.run("the input pipeline check", read)
        if pipeline and pipeline != self.journal.run.pipelines.get(mode):
            self.journal.add(pipeline)
            self.watcher.has_workers |= bool(pipeline.workers and pipeline.processes)

    def expect_steps(self, steps: int) -> None:
        """The fit is cut to this many steps of each mode."""
        self._tracing.schedule.expect(steps)

    def epoch_begin(self, epoch: int) -> None:
        self._epoch, done = epoch, self.steps.done["train"]
        self._epoch_first_step = self._memory_step = done
        self._tracing.schedule.epoch_begin(done)
        self.guard.run(TIMING, self.steps.epoch_begin)

    def step_begin(self, mode: Mode, batch: object = None, traceable: bool = True) -> None:
        """`traceable` is False for a step that does only a part of the work, as in accumulation."""
        if self._mode:
            self.step_end()
        self._mode, tracing = mode, self._tracing
        self.guard.run(TIMING, self.steps.begin, mode)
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
        now = self.guard.run(TIMING, self.steps.end, mode, batch, traced, count) or perf_counter()
        if self._stopwatch:
            self._stopwatch.step_end()
            if self._team.must_stop():
                self._raise_if_failing()
        if now >= self._tick_at or self.steps.done["train"] >= self._memory_step or traced:
            self.guard.run("periodic checks", self._tick, mode, now)
            self._raise_if_failing()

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
        done, batches = self.steps.done["validation"], pipeline.batches if pipeline else None
        self._tracing.schedule.validation_begin(done, batches)
        self.guard.run(TIMING, self.steps.validation_begin)

    def validation_end(self) -> None:
        self.step_end()
        self.guard.run(TIMING, self.steps.validation_end)

    @property
    def in_epoch(self) -> bool:
        return self._epoch is not None

    def epoch_end(self) -> Metrics:
        """The epoch's final figures, as far as they go to loggers. Then call `say_epoch`."""
        self.step_end()
        epoch, self._epoch = self._epoch, None
        if epoch is None or self.finished:
            return {}
        self.guard.run(TIMING, self.steps.pause)
        metrics = self.guard.run("epoch figures", self._close_epoch, epoch) or {}
        return {} if self.options.metrics == "none" else metrics

    def say_epoch(self) -> None:
        """May raise `FindingError`."""
        line, self._epochs.line = self._epochs.line, None
        if line and not self.finished:
            if self._reviews_epoch or self._review_is_due():
                self._review(opening=True, now=True)
            self.journal.say(self.journal.announcer.epoch, line)
            self._raise_if_failing()

    def report(self) -> RunReport:
        """The report so far."""
        return self.journal.report()

    def finish(self, error: BaseException | None = None) -> None:
        """End the fit, from any thread. Without an `error`, it may raise `FindingError`."""
        if self.finished or os.getpid() != self._pid:
            return
        with self._finishing:
            if self.finished:
                return
            self.finished = True
            if self._traced:
                self._end_trace(failed=True)
            self._mode = None
            self.guard.always("the last readings", self._read_last, error)
            for stop in (self.watcher.stop, self._sampler.stop, self.clock.close, self.patches.undo,
                         self._tracing.close, self.engine.close):  # fmt: skip
                self.guard.always("clean-up", stop)
            end = (
                round(perf_counter() - self._started, 4),
                error,
                self._memory.latest,
                self.sources,
            )
            self.guard.always("the last readings", self._evidence.end, *end)
            self._team.gather()
            report = self.journal.close()
            failing = self._team.close(self.journal.failing)
            self._on_finish(report)
        if error is None and failing:
            raise FindingError(failing)

    def _read_model(self, urgent: bool = False) -> None:
        had_devices = bool(self._evidence.devices)
        self._news |= self._evidence.placement(urgent) | self._evidence.settings()
        if self._evidence.devices and not had_devices:
            self.clock.queue = self.guard.run(TIMING, self.engine.queue) or self.clock.queue
            self.guard.run("memory readings", self._memory.sample)
            self.watcher.on_gpu = True

    def _review(self, opening: bool = False, now: bool = False) -> None:
        """The first line waits for the driver's answer, until it is overdue or another is due."""
        run, at = self.journal.run, perf_counter()
        overdue = at - self._started > _OVERDUE_S
        self._evidence.hardware(overdue)
        self._tracing.announced()
        ready = run.cards if run.on_gpu else run.build
        if ready or opening or (overdue and run.placement) or self.journal.announcer.opened:
            self._reviewed_at, self._news = at, False
            self.journal.review(now)

    def _review_is_due(self) -> bool:
        opened = self.journal.announcer.opened
        return self._news or not opened or self._check_is_due(self._reviewed_at)

    def _check_is_due(self, last: float) -> bool:
        now = perf_counter()
        return now - last >= min(max((now - self._started) / 4, _FIRST_CHECK_S), _LONGEST_CHECK_S)

    def _end_trace(self, failed: bool = False) -> None:
        self._traced, self._news = False, True
        self._tracing.end(failed)
        self._profile.resume(self.windows.warm_up)

    def _tick(self, mode: Mode, now: float) -> None:
        """The work that follows some steps only."""
        done = self.steps.done["train"]
        if self.windows.warm_up and (
            done >= LIMITS.warm_up_steps or not self.journal.run.placement
        ):
            self._read_model(urgent=True)
        if self.windows.warm_up and done >= LIMITS.warm_up_steps:
            self.journal.add(self.windows.close(ends_warm_up=True))
            self._profile.resume(False)
            if self._stopwatch:
                self._stopwatch.warmed_up()
        if mode == "train" and self._epoch is not None and done >= self._memory_step:
            self._note_memory(done)
        if now >= self._tick_at:
            self._on_the_clock(mode, now, done)
        if self._news or not self.journal.announcer.opened:
            self._review()

    def _note_memory(self, done: int) -> None:
        if not self.windows.warm_up:
            self.guard.run("memory readings", self._memory.after_step, done)
        gap = max((done - self._epoch_first_step) // 6, 1)
        closely = len(self.journal.run.epochs) < _CLOSELY_WATCHED_EPOCHS
        self._memory_step = done + gap if closely else math.inf  # then the clock asks for them

    def _on_the_clock(self, mode: Mode, now: float, done: int) -> None:
        self._tick_at = now + min(_TICK_S, self.options.report_interval)
        self._news |= self._evidence.hardware() | self._tracing.announced()
        interim = self._epochs.interim_is_due(now)
        if interim or self._check_is_due(self.windows.closed_at):
            self._memory_step = done
            self._close_window()
            self._news = True
        if interim and self._epoch is not None:
            self._read_model()
            self._review(opening=True)
            self._tracing.schedule.interim(done, now - self._started)
            self._epochs.interim(
                f"epoch {self._epoch}, step {int(done - self._epoch_first_step):,}"
            )

    def _add_window(self) -> Window:
        window = self.windows.close()
        with self.journal.lock:  # a review must see both or neither
            self.journal.add(window)
            timed = self._stopwatch if not window.warm_up else None
            if timed and (waits := timed.attempt(timed.take)):
                self.journal.add(waits)
        return window

    def _close_window(self) -> None:
        window = self._add_window()
        if window.timed_steps >= LIMITS.least_steady_steps and not window.warm_up:
            step_s = window.timed_s / window.timed_steps
            if self._tracing.schedule.note_step_time(step_s, self.steps.done["train"]):
                self._profile.restart()

    def _close_epoch(self, epoch: int) -> Metrics:
        self._read_model(urgent=len(self.journal.run.epochs) < 2)
        self._news |= self._evidence.hardware() | self._tracing.announced()
        if not self.windows.warm_up and self.steps.done["train"] - self._epoch_first_step < 2:
            self._note_memory(self.steps.done["train"])
        self._close_window()
        self._reviews_epoch = self._review_is_due()
        if self._reviews_epoch and self._stopwatch:  # its findings go with its figures
            self._review(opening=True)
        return self._epochs.close(epoch)

    def _stalled(self, stall: Stall) -> None:
        self.journal.add(stall)
        self._team.stalled(stall)
        self.journal.review()
        self._tick_at = 0

    def _raise_if_failing(self) -> None:
        if not self.finished and (failing := self._team.failing(self.journal.failing)):
            error = FindingError(failing)
            self.finish(error)
            raise error

    def _read_last(self, error: BaseException | None) -> None:
        if self.journal.run.placement is None:
            self._read_model(urgent=True)
        if self.journal.run.placement and not self.journal.run.on_gpu:
            self._sampler.surveyed.wait(_LAST_ANSWER_S)  # training is over, and this is the answer
        self._evidence.hardware(overdue=True)
        self._tracing.announced()
        self._add_window()
