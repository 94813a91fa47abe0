"""Runs the work that is due only now and then: reading the model, closing windows, the rules."""

from ..analysis.run import Run
from ..collectors.steps import Step
from ..distributed.single_process import SingleProcess
from ..outputs.metrics import Metrics
from ..records.thresholds import LIMITS
from ..rules.core.registry import rule_for
from ..runtime import clock
from ..runtime.backoff import share_of
from ..runtime.guard import Guard, Part
from .collectors import Collectors
from .epochs import EpochMetrics
from .light_mode import MIN_LIGHT_S, LightMode
from .options import Options
from .readings import Readings
from .reporter import LiveReporter
from .tracing import StepTracing
from .windows import Windows

# A tick only asks whether anything is due. Its gap is a share of the run, within these bounds.
_TICK_SHARE = 0.05
_MIN_TICK_S = 0.25
_MAX_TICK_S = 1.0
# A check closes a window, and runs the rules.
_CHECK_SHARE = 0.25
_MIN_CHECK_S = 0.5
_MAX_CHECK_S = 30.0
# A row takes about a millisecond, so those that follow one within this gap repeat it.
_ROW_SHARE = 0.05
_MAX_ROW_GAP_S = 0.25
_DRIVER_OVERDUE_S = 5.0
_URGENTLY_READ_EPOCHS = 2


class Scheduler:
    """Decides what is due, at each step that is not routine and around epochs and validation.

    It belongs to the training thread, and has no thread or timer of its own.

    Attributes:
        epoch: the one under way, if any.
    """

    def __init__(
        self,
        *,
        options: Options,
        collectors: Collectors,
        readings: Readings,
        windows: Windows,
        tracing: StepTracing,
        light_mode: LightMode,
        epochs: EpochMetrics,
        reporter: LiveReporter,
        job: SingleProcess,
        guard: Guard,
        started_at: float,
    ) -> None:
        self.epoch: int | None = None
        self._report_interval = options.report_interval
        self._collectors = collectors
        self._done = collectors.steps.done
        self._growth = collectors.growth
        self._readings = readings
        self._windows = windows
        self._tracing = tracing
        self._light_mode = light_mode
        self._epochs = epochs
        self._reporter = reporter
        self._run = reporter.run
        self._job = job
        self._guard = guard
        self._started_at = started_at
        self._steady_from = started_at
        self._rules_ran_at = started_at
        self._tick_at = 0.0
        self._has_news = False  # there is evidence that the rules have not seen
        self._epoch_first_batch = 0
        self._model_read_at_step: int | None = None
        self._epoch_line: str | None = None  # of the epoch that has ended, until it is logged
        self._epoch_needs_rules = False
        self._row: Metrics = {}
        self._row_due = 0.0  # in steps
        self._row_tokens = 0

    def start(self) -> None:
        """Logs the first line, if the driver answers in time."""
        self._readings.wait_for_first()
        self._run_rules()

    def epoch_begin(self, epoch: int) -> None:
        self.epoch = epoch
        self._epoch_first_batch = self._collectors.steps.batches
        self._growth.epoch_begin(self._done["train"])
        self._tracing.schedule.epoch_begin(self._done["train"], self._may_trace)

    def validation_begin(self) -> None:
        pipeline = self._run.pipelines.get("validation")
        batches = (pipeline and pipeline.batches) or 1  # if it is not known, there may be no second
        self._tracing.schedule.validation_begin(self._done["validation"], batches)
        self._growth.validation_begin(self._done["validation"])

    def validation_end(self) -> None:
        if readings := self._growth.validation_end():
            self._reporter.record(readings)

    def after_step(self, step: Step, traced: bool, is_ordinary: bool) -> None:
        """Does what is due after a step that was not routine, and says how many next will be."""
        if step.mode == "train":
            self._tracing.after_step(step, traced)
            if self._light_mode.after_step(step, is_ordinary):
                self._growth.read_soon(self._done["train"] - 1)
                self._has_news = True
        if traced or step.ended_at >= self._tick_at or step.number >= self._growth.due[step.mode]:
            self._has_news |= traced
            self._guard.run(Part.PERIODIC_CHECKS, self._do_what_is_due, step)
        if step.mode == "train" and not self._job.is_distributed:
            self._expect_routine_steps()

    def read_model_for_epoch(self) -> None:
        """Takes the reading that stands for the epoch, unless more training steps follow."""
        self._guard.run(Part.PERIODIC_CHECKS, self._read_model_for_epoch)

    def epoch_end(self) -> Metrics:
        """Closes the epoch under way, and returns its metrics. Its line waits for `log_epoch`."""
        epoch, self.epoch = self.epoch, None
        return self._guard.run(Part.EPOCH_METRICS, self._close_epoch, epoch) or {}

    def log_epoch(self) -> None:
        """Logs the line of the epoch that has ended, after any new findings."""
        line, self._epoch_line = self._epoch_line, None
        if line:
            if self._epoch_needs_rules or self._rules_are_due():
                self._run_rules(needs_first_line=True, now=True)
            self._reporter.log_epoch(line)

    def metrics_so_far(self) -> Metrics:
        return self._guard.run(Part.EPOCH_METRICS, self._metrics_so_far) or {}

    def metrics_since_last_row(self, tokens: int) -> Metrics:
        """When a row is due follows from the job's step time, so that all ranks agree on it."""
        self._row_tokens += tokens
        done = self._done["train"]
        if done >= self._row_due:
            tokens, self._row_tokens = self._row_tokens, 0
            self._row = self._guard.run(Part.EPOCH_METRICS, self._close_row, tokens) or {}
            if (step_ms := self._row.get("gpu/step_ms") or 0) > 0:
                self._row_due = done + min(_ROW_SHARE * done, 1e3 * _MAX_ROW_GAP_S / step_ms)
        return self._row

    def finish(self, failed: bool) -> None:
        """Takes the last readings. An epoch that an error has cut short gets a last row."""
        self._light_mode.stop(within_step=failed)
        self._readings.read_last()
        self.validation_end()
        # What follows a finished pass is only the monitor's own wait for other ranks.
        if self.epoch is not None or self._run.start.task == "fit" or not self._run.epochs:
            self._windows.close()
        if failed and self.epoch is not None and self._batches_in_epoch():
            self._guard.run(Part.EPOCH_METRICS, self._log_interim, self.epoch)

    @property
    def _may_trace(self) -> bool:
        return self._tracing.is_affordable or not self._light_mode.is_settled

    def _expect_routine_steps(self) -> None:
        if event := self._collectors.step_times.next_event():
            until_memory = self._growth.due["train"] - 1 - self._done["train"]
            steps = min(self._tracing.steps_until_due("train"), until_memory)
            until = min(self._tick_at, event[0], self._light_mode.burst_ends_at)
            self._collectors.steps.expect_routine(steps=steps, until=until, batches=event[1])
            if self._light_mode.is_settled:
                check_at = self._windows.closed_at + self._check_gap_s()
                due_at = min(self._epochs.interim_due_at, check_at)
                self._light_mode.start_if_due(steps, until=max(due_at, self._tick_at))

    def _do_what_is_due(self, step: Step) -> None:
        if self._windows.warm_up:
            self._during_warm_up(step.ended_at)
        if step.number >= self._growth.due[step.mode]:
            if step.mode == "validation":
                self._growth.after_validation_step(step.number)
            elif self.epoch is not None:
                self._growth.after_training_step(step.number, self._windows.warm_up)
        if step.ended_at >= self._tick_at:
            self._tick(step.ended_at)
        if self._has_news or not self._reporter.has_first_line:
            self._run_rules()

    def _during_warm_up(self, now: float) -> None:
        is_over = self._done["train"] >= LIMITS.warm_up_steps
        if is_over or not self._run.placement:
            self._has_news |= self._readings.read_model(urgent=True)
        if is_over:
            self._windows.end_warm_up()
            self._steady_from = now

    def _tick(self, now: float) -> None:
        interval = self._report_interval
        elapsed_s = now - self._started_at
        gap_s = share_of(min(elapsed_s, interval), _TICK_SHARE, _MIN_TICK_S, _MAX_TICK_S)
        self._tick_at = now + min(gap_s, interval)
        self._collectors.memory.fold()
        self._has_news |= self._readings.read_news()
        interim_is_due = now >= self._epochs.interim_due_at
        was_suspended = self._collectors.suspensions.have_occurred()
        if interim_is_due or was_suspended or self._check_is_due(self._windows.closed_at):
            self._growth.read_soon(self._done["train"])
            self._close_window()
            self._has_news = True
        if interim_is_due and self.epoch is not None:
            self._readings.read_model()
            if self._may_trace:
                self._tracing.schedule.interim(self._done["train"], elapsed_s)
            self._log_interim(self.epoch)

    def _log_interim(self, epoch: int) -> None:
        self._run_rules(needs_first_line=True)
        self._epochs.interim(epoch, self._batches_in_epoch(), self._reporter.log_interim)

    def _batches_in_epoch(self) -> int:
        return self._collectors.steps.batches - self._epoch_first_batch

    def _metrics_so_far(self) -> Metrics:
        is_stale = clock.now() - self._windows.closed_at >= _MIN_CHECK_S
        if is_stale or not self._run.steady.timed_steps:
            self._close_window()
        return self._epochs.so_far()

    def _close_row(self, tokens: int) -> Metrics:
        """Frequent rows leave no window for a tick to close, so they bring the checks on too."""
        if self._check_is_due(self._rules_ran_at):
            self._growth.read_soon(self._done["train"])
            self._has_news = True
        self._close_window()
        return self._epochs.row(tokens)

    def _read_model_for_epoch(self) -> None:
        urgent = len(self._run.epochs) < _URGENTLY_READ_EPOCHS
        self._has_news |= self._readings.read_model(urgent)
        self._model_read_at_step = self._done["train"]

    def _close_epoch(self, epoch: int) -> Metrics:
        if self._model_read_at_step != self._done["train"]:
            self._read_model_for_epoch()
        self._has_news |= self._readings.read_news()
        self._growth.epoch_end(self._done["train"], self._windows.warm_up)
        self._close_window()
        self._epoch_needs_rules = self._rules_are_due()
        if self._epoch_needs_rules and self._job.is_distributed:
            self._run_rules(needs_first_line=True)  # a rank sends its findings with its metrics
        metrics, self._epoch_line = self._epochs.close(epoch)
        return metrics

    def _close_window(self) -> None:
        self._light_mode.stop()
        self._tracing.after_window(self._windows.close())

    def _run_rules(self, needs_first_line: bool = False, now: bool = False) -> None:
        """Runs the rules, which also logs the first line.

        That line waits for the driver's answer, until it is overdue or another line needs it.
        """
        run = self._run
        at = clock.now()
        overdue = at - self._started_at > _DRIVER_OVERDUE_S
        self._readings.read_news(overdue)
        answered = run.gpus if run.on_gpu else run.build
        may_log = answered or needs_first_line or (overdue and run.placement)
        if not may_log and not self._reporter.has_first_line:
            return
        self._rules_ran_at = at
        self._has_news = False
        thorough = self._guard.run(Part.STACK_SAMPLING, _needs_every_sample, run)
        self._collectors.stacks.set_thorough(bool(thorough))
        self._reporter.run_rules(now)

    def _rules_are_due(self) -> bool:
        if self._has_news or not self._reporter.has_first_line:
            return True
        return self._check_is_due(self._rules_ran_at)

    def _check_is_due(self, last_at: float) -> bool:
        return clock.now() - last_at >= self._check_gap_s()

    def _check_gap_s(self) -> float:
        awaits_news = self._reporter.holds_a_warning or self._light_mode.memory_rises
        if self._light_mode.is_settled and not awaits_news:
            return MIN_LIGHT_S
        return share_of(clock.now() - self._steady_from, _CHECK_SHARE, _MIN_CHECK_S, _MAX_CHECK_S)


def _needs_every_sample(run: Run) -> bool:
    """Whether the rules take the idle share from the samples, or may put a cost on any line."""
    has_no_utilization = any(gpu.index is None or gpu.unreadable for gpu in run.gpus)
    return has_no_utilization or any(rule_for(seen.work.code).makes_mixed for seen in run.work())
