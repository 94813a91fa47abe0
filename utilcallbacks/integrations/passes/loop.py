"""Follows a hand-written loop from when it asks for batches: a step lasts until it asks again."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...monitor.loggers import Loggers
from ...monitor.run_monitor import RunMonitor
from ...records.base import Mode
from ...records.findings import FindingError
from ...runtime.guard import Part
from .log_function import LogFunction
from .read_ahead import ReadAhead


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    loader: Iterable[Any]
    validation: bool  # the user has said so
    made_at: int = 0  # how many passes had begun by then
    mode: Mode | None = None  # once it has begun
    number: int = 0
    batches: int = 0
    has_run_out: bool = False
    beside: list[object] = field(default_factory=list)  # the loaders that are zipped with its own


class PassLoop:
    """Turns the passes over wrapped loaders into epochs, validation and steps.

    At most one pass of each mode leads. The others, as in `zip`, only have their fetches timed.
    A subclass adds what its framework can tell.
    """

    def __init__(self, run: RunMonitor) -> None:
        self._run = run
        self._fetching = self._run.fetching()
        self._attempt = partial(self._run.attempt, Part.LOOP_TIMING)
        self._light = run.light_steps()
        self._pid = os.getpid()
        self._thread = threading.get_ident()
        self._leading: dict[Mode, Pass] = {}
        self._lengths: dict[Mode, int] = {}  # of the latest whole pass; `len` is the user's code
        self.passes_begun = 0
        self._epochs = 0
        self._epoch_first_step = 0
        self._in_step: Pass | None = None  # whose step is under way
        self._batch: object = None
        self._failure: FindingError | None = None
        self._loggers = Loggers()
        self._read_ahead = ReadAhead()

    def log_to(self, log: Callable[[dict[str, float]], object]) -> None:
        """Has `log` called with the metrics of each epoch and of each interim line."""
        self._loggers = LogFunction(log, self._run)
        self._run.send_to(self._loggers)

    def start(self) -> None:
        """May raise `FindingError`."""
        self._run.excuse_stalls_while(self._may_stand_still)
        self._run.allow_light_mode(PassLoop.next)
        self._run.start()

    def new_pass(
        self, loader: Iterable[Any], validation: bool, start: Callable[[Any], Iterator[Any]]
    ) -> tuple[Pass, Iterator[Any]]:
        """Calls `start(loader)`, which may start workers. Returns the pass, and its batches."""
        new = Pass(loader, validation, made_at=self.passes_begun)
        if validation or self._validates(new):
            phase = self._run.phase("input", "validation")
        else:
            phase = self._run.phase("epoch-start")
        with phase:
            return new, start(loader)

    def next(self, current: Pass, batches: Iterator[Any]) -> Any:
        """Ends the open step, fetches a batch, and begins its step. May raise `FindingError`."""
        light = self._light
        is_ours = threading.get_ident() == self._thread and os.getpid() == self._pid
        if is_ours and light.is_on and current is self._in_step:
            self._in_step = None
            light.count(self._batch)
            self._batch = None
        elif not (is_ours and self._make_way_for(current)):
            with nullcontext() if light.is_on or not self._is_watched() else self._fetching:
                return next(batches)
        try:
            with nullcontext() if light.is_on else self._fetching:
                batch = next(batches)
        except StopIteration:
            self._run_out(current)
            raise
        current.batches += 1
        if light.is_on:
            self._before_step(current, batch)
            self._in_step = current
            self._batch = batch
        else:
            self._begin_step(current, batch)
        return batch

    def leave(self, left: Pass) -> None:
        """The loop has dropped its iterator: for `break`, or because an exception is on its way.

        Only what follows tells which, so the epoch stays open until then.
        """
        if left.mode is None or self._leading.get(left.mode) is not left or not self._is_watched():
            return
        try:
            if self._in_step is left:
                self._cut_step_short()
            self._end_pass(left, whole=left.has_run_out)
        except FindingError as error:  # a finalizer cannot raise
            self._failure = error

    def close(self, failed: bool) -> None:
        """The `with` block ends. Unless it `failed`, this may raise `FindingError`."""
        if not failed:
            self._raise_held_failure()
            if self._is_watched():
                self._cut_step_short()
                self._end_validation()
                self._end_epoch()

    # What a subclass may override.

    def _may_stand_still(self) -> bool:
        """Whether the loop is at work that finishes no step. Asked on a background thread."""
        return self._in_step is None

    def _validates(self, current: Pass) -> bool:
        """Whether a pass that was given as an epoch looks like validation, as it begins."""
        return False

    def _guessed_wrong(self) -> bool:
        """Whether such a pass has turned out to train."""
        return False

    def _only_evaluated(self) -> bool:
        """Whether the open training step has turned out to be one of validation."""
        return False

    def _before_step(self, current: Pass, batch: object) -> None:
        """Runs when a batch has been fetched."""

    def _after_step(self, current: Pass) -> None:
        """Runs when the loop is done with that batch."""

    def _step_is_empty(self) -> bool:
        """Whether the open training step is known to have done no work."""
        return False

    def _is_traceable(self, current: Pass) -> bool:
        """Whether the training step that begins now may be traced."""
        return self._read_ahead.expects_work and not current.has_run_out

    # Passes, epochs and steps.

    def _is_watched(self) -> bool:
        """Whether the caller is the training thread of a fit that is under way."""
        return (
            self._run.on_training_thread() and os.getpid() == self._pid and self._run.is_running()
        )

    def _raise_held_failure(self) -> None:
        if self._failure:
            failure, self._failure = self._failure, None
            raise failure

    def _make_way_for(self, current: Pass) -> bool:
        """Ends the open step. Returns whether this pass's next batch begins one."""
        self._raise_held_failure()
        if not self._is_watched() or (
            current is not self._in_step and not self._take_lead(current)
        ):
            return False
        if current is self._in_step and current.mode == "train":
            if current.batches == 1 and self._read_ahead.expects_work and self._only_evaluated():
                self._turn_into_validation(current)
            else:
                self._note_read_ahead(current)
        self._end_step()
        guessed_validation = current.mode == "validation" and not current.validation
        if guessed_validation and self._guessed_wrong():
            self._end_validation()
            self._begin_pass(current, "train")
        return True

    def _take_lead(self, current: Pass) -> bool:
        """Makes this the leading pass of its mode, unless it runs beside that one."""
        mode = current.mode
        if mode is None:
            mode = "validation" if current.validation or self._validates(current) else "train"
        leader = self._leading.get(mode)
        if leader is not current and leader is not None and current.made_at < leader.number:
            if not current.beside:
                current.beside.append(leader.loader)
                leader.beside.append(current.loader)
                self._describe(leader, mode)
            return False
        self._cut_step_short()
        if mode == "train":
            self._end_validation()
        if leader is not current:
            self._begin_pass(current, mode)
        return True

    def _begin_pass(self, current: Pass, mode: Mode) -> None:
        run = self._run
        self._end_validation()
        if mode == "train" or "train" not in self._leading:
            self._end_epoch()
        self.passes_begun += 1
        current.mode = mode
        current.number = self.passes_begun
        self._leading[mode] = current
        if mode == "train":
            self._read_ahead.pass_begin()
        self._describe(current, mode)
        if mode == "validation":
            run.validation_begin()
        elif not run.in_epoch():
            self._epoch_first_step = run.steps_done("train")
            run.epoch_begin(self._epochs)

    def _turn_into_validation(self, current: Pass) -> None:
        """Drops its first step. An epoch with no step is none."""
        self._cut_step_short()
        self._end_pass(current, whole=False)
        self._begin_pass(current, "validation")

    def _describe(self, current: Pass, mode: Mode) -> None:
        per_step = self._read_ahead.per_step if mode == "train" else 1
        self._run.describe_input(
            mode,
            lambda: [current.loader, *current.beside] if current.beside else current.loader,
            batches=math.ceil(self._lengths.get(mode, 0) / per_step),
            batches_per_step=per_step if per_step > 1 else None,
        )

    def _begin_step(self, current: Pass, batch: object) -> None:
        self._before_step(current, batch)
        self._in_step = current
        self._batch = batch
        traceable = current.mode == "validation" or self._is_traceable(current)
        self._run.step_begin(current.mode or "train", batch, traceable)

    def _note_read_ahead(self, current: Pass) -> None:
        """Drops the open training step if, as expected, the loop has only gathered its batch."""
        ahead = self._read_ahead
        if self._step_is_empty():
            if not ahead.expects_work:
                self._run.step_abandon()
            ahead.idle += 1
            return
        if ahead.idle and not ahead.has_worked:
            self._run.trace_again()
        per_step = ahead.per_step
        ahead.note_work()
        if ahead.per_step != per_step:
            self._run.rule_out_light_mode()  # not every fetch begins a step
            self._describe(current, "train")

    def _run_out(self, current: Pass) -> None:
        """Ends the pass, or begins a last step for the batches that the loop still holds."""
        has_last_step = (
            current.mode == "train" and self._read_ahead.holds_batches and not current.has_run_out
        )
        current.has_run_out = True
        if has_last_step:
            self._begin_step(current, None)
        else:
            self._end_pass(current, whole=True)

    def _end_step(self) -> None:
        current, self._in_step = self._in_step, None
        batch, self._batch = self._batch, None
        if current is not None:
            self._after_step(current)
            end_step = self._light.count if self._light.is_on else self._run.step_end
            end_step(batch)

    def _cut_step_short(self) -> None:
        """Ends the step at a `break`. One that came before any work is no step."""
        trains = self._in_step is not None and self._in_step.mode == "train"
        if trains and self._step_is_empty():
            self._run.step_abandon()
        self._end_step()

    def _end_pass(self, current: Pass, whole: bool) -> None:
        if whole and current.mode:
            self._lengths[current.mode] = current.batches
        if current.mode == "validation":
            self._end_validation()
            return
        self._leading.pop("train", None)
        if whole:
            self._end_epoch()
        else:
            self._run.epoch_steps_are_over()

    def _end_validation(self) -> None:
        if self._leading.pop("validation", None):
            self._run.validation_end()

    def _end_epoch(self) -> None:
        """Ends the open epoch. A pass with no step, such as a look at the first batch, is none."""
        run = self._run
        if run.in_epoch() and run.steps_done("train") > self._epoch_first_step:
            self._epochs += 1
            self._loggers.log_metrics(run.epoch_end())
            run.log_epoch()
