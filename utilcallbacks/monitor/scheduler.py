"""The work that is done now and then: reading the model, closing windows, running the rules."""

import math

from ..collectors.phases import TIMING
from ..outputs.metrics import Metrics
from ..records.base import Mode
from ..records.placement import ValidationMemory
from ..records.thresholds import LIMITS
from ..records.timing import Window
from ..runtime import clock
from ..runtime.guard import Guard
from .collectors import Instruments
from .epochs import Epochs
from .options import Options
from .recorder import Recorder

_FIRST_TICK_S = 0.25
_LONGEST_TICK_S = 1.0
_TICKS = 20
_FIRST_CHECK_S = 0.5
_LONGEST_CHECK_S = 30.0
# Before the first step the driver has a moment to answer, so that the first line is complete.
_FIRST_ANSWER_S = 0.1
_OVERDUE_S = 5.0
_LAST_ANSWER_S = 2.0
_CLOSELY_WATCHED_EPOCHS = 10


class Checks:
    """Used on the training thread. `tick` is due at `tick_at`, or after step `memory_step`."""

    def __init__(self, options: Options, journal: Recorder, kit: Instruments, guard: Guard) -> None:
        self.news = False  # there is evidence that the rules have not seen
        self.epoch: int | None = None  # the one under way
        self.tick_at = 0.0
        self.memory_step: dict[Mode, float] = {"train": 0, "validation": math.inf}
        self._options = options
        self._journal = journal
        self._kit = kit
        self._guard = guard
        self._steps = kit.steps
        self._windows = kit.windows
        self._tracing = kit.tracing
        self._evidence = kit.evidence
        self._stopwatch = journal.team.stopwatch
        self._epochs = Epochs(options, journal, kit.windows, kit.meter, guard)
        self._started = self._steady_from = self._reviewed_at = kit.started
        self._epoch_first_step = self._last_epoch_steps = 0
        self._reviews_epoch = False
        self._read_at_step: int | None = None
        self._in_validation: list[tuple[int, int]] = []
        self._validation_first_step = 0

    def read_first(self) -> None:
        self._read_model(urgent=True)

    def review_first(self) -> None:
        sampler = self._kit.sampler
        (sampler.reading if self._evidence.devices else sampler.surveyed).wait(_FIRST_ANSWER_S)
        self._review()

    def epoch_begin(self, epoch: int) -> None:
        self.epoch = epoch
        done = self._steps.done["train"]
        self._last_epoch_steps = done - self._epoch_first_step
        self._epoch_first_step = self.memory_step["train"] = done
        self._tracing.schedule.epoch_begin(done)

    def validation_begin(self) -> None:
        self._validation_first_step = done = self._steps.done["validation"]
        closely = len(self._journal.run.epochs) < _CLOSELY_WATCHED_EPOCHS
        self.memory_step["validation"] = done if closely else math.inf

    def validation_end(self) -> None:
        points, self._in_validation = self._in_validation, []
        if len(points) >= LIMITS.growth_points:
            self._journal.add(ValidationMemory(tuple(points)))

    def read_for_the_epoch(self) -> None:
        """This reading stands for the epoch, unless more training steps follow."""
        self._read_model(urgent=len(self._journal.run.epochs) < 2)
        self._read_at_step = self._steps.done["train"]

    def tick(self, mode: Mode, now: float) -> None:
        """The work that follows some steps only."""
        done = self._steps.done["train"]
        if self._windows.warm_up and (
            done >= LIMITS.warm_up_steps or not self._journal.run.placement
        ):
            self._read_model(urgent=True)
        if self._windows.warm_up and done >= LIMITS.warm_up_steps:
            self._journal.add(self._windows.close(ends_warm_up=True))
            self._steady_from = now
            self._kit.profile.resume(False)
            if self._stopwatch:
                self._stopwatch.warmed_up()
        if mode == "train" and self.epoch is not None and done >= self.memory_step[mode]:
            self._note_memory(done)
        if mode == "validation" and self._steps.done[mode] >= self.memory_step[mode]:
            self._note_validation_memory()
        if now >= self.tick_at:
            self._on_the_clock(mode, now, done)
        if self.news or not self._journal.announcer.opened:
            self._review()

    def close_epoch(self, epoch: int) -> Metrics:
        if self._read_at_step != self._steps.done["train"]:
            self.read_for_the_epoch()
        self.news |= self._evidence.hardware() | self._tracing.announced()
        if not self._windows.warm_up and self._steps.done["train"] - self._epoch_first_step < 2:
            self._note_memory(self._steps.done["train"])
        self._close_window()
        self._windows.epoch.device_is_behind = self._steps.device_is_behind
        self._reviews_epoch = self._review_is_due()
        if self._reviews_epoch and self._stopwatch:  # its findings go with its figures
            self._review(opening=True)
        return self._epochs.close(epoch)

    def say_epoch(self) -> None:
        line, self._epochs.line = self._epochs.line, None
        if line:
            if self._reviews_epoch or self._review_is_due():
                self._review(opening=True, now=True)
            self._journal.say(self._journal.announcer.epoch, line)

    def read_last(self) -> None:
        if self._journal.run.placement is None:
            self._read_model(urgent=True)
        if self._journal.run.placement and not self._journal.run.on_gpu:
            self._kit.sampler.surveyed.wait(_LAST_ANSWER_S)  # it says why no GPU was used
        self._evidence.hardware(overdue=True)
        self._tracing.announced()
        self.validation_end()
        self._add_window()

    def _read_model(self, urgent: bool = False) -> None:
        had_devices = bool(self._evidence.devices)
        self.news |= self._evidence.placement(urgent) | self._evidence.settings()
        if self._evidence.devices and not had_devices:
            timer = self._kit.timer
            timer.queue = self._guard.run(TIMING, self._kit.engine.queue) or timer.queue
            self._guard.run("memory readings", self._kit.memory.sample)
            self._kit.watcher.on_gpu = True

    def _review(self, opening: bool = False, now: bool = False) -> None:
        """The first line waits for the driver's answer, until it is overdue or another is due."""
        run = self._journal.run
        at = clock.now()
        overdue = at - self._started > _OVERDUE_S
        self._evidence.hardware(overdue)
        self._tracing.announced()
        ready = run.cards if run.on_gpu else run.build
        if ready or opening or (overdue and run.placement) or self._journal.announcer.opened:
            self._reviewed_at = at
            self.news = False
            blind = any(card.index is None or card.unreadable for card in run.cards)
            on_cpu = any(seen.work.code in ("cpu-op", "cpu-tensor") for seen in run.work())
            self._kit.profile.pace.thorough = blind or on_cpu
            self._journal.review(now)

    def _review_is_due(self) -> bool:
        opened = self._journal.announcer.opened
        return self.news or not opened or self._check_is_due(self._reviewed_at)

    def _check_is_due(self, last: float) -> bool:
        now = clock.now()
        return now - last >= min(
            max((now - self._steady_from) / 4, _FIRST_CHECK_S), _LONGEST_CHECK_S
        )

    def _note_memory(self, done: int) -> None:
        if not self._windows.warm_up:
            self._guard.run("memory readings", self._kit.memory.after_step, done)
        gap = max((done - self._epoch_first_step) // 6, self._last_epoch_steps // 9, 1)
        closely = len(self._journal.run.epochs) < _CLOSELY_WATCHED_EPOCHS
        self.memory_step["train"] = done + gap if closely else math.inf  # then the clock asks

    def _note_validation_memory(self) -> None:
        done = self._steps.done["validation"]
        step = done - self._validation_first_step
        if now := self._guard.run("memory readings", self._kit.memory.sample):
            self._in_validation.append((step, now.in_use_bytes))
        self.memory_step["validation"] = done + max(step // 6, 1)

    def _on_the_clock(self, mode: Mode, now: float, done: int) -> None:
        interval = self._options.report_interval
        gap = max(min(now - self._started, interval) / _TICKS, _FIRST_TICK_S)
        self.tick_at = now + min(gap, _LONGEST_TICK_S, interval)
        self.news |= self._evidence.hardware() | self._tracing.announced()
        interim = self._epochs.interim_is_due(now)
        if interim or self._check_is_due(self._windows.closed_at):
            self.memory_step["train"] = done
            self._close_window()
            self.news = True
        if interim and self.epoch is not None:
            self._read_model()
            self._review(opening=True)
            self._tracing.schedule.interim(done, now - self._started)
            self._epochs.interim(f"epoch {self.epoch}, step {done - self._epoch_first_step:,}")

    def _add_window(self) -> Window:
        window = self._windows.close()
        with self._journal.lock:  # a review must see both or neither
            self._journal.add(window)
            timed = self._stopwatch if not window.warm_up else None
            if timed and (waits := timed.attempt(timed.take)):
                self._journal.add(waits)
        return window

    def _close_window(self) -> None:
        window = self._add_window()
        if window.timed_steps >= LIMITS.least_steady_steps and not window.warm_up:
            step_s = window.timed_s / window.timed_steps
            if self._tracing.schedule.note_step_time(step_s, self._steps.done["train"]):
                self._kit.profile.pace.restart()
