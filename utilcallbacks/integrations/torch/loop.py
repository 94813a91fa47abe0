"""Follows a hand-written loop from when it asks for batches: a step lasts until it asks again."""

import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from ...monitor.run_monitor import RunMonitor
from ...records.base import Mode
from ...records.findings import FindingError
from .parts import Checkpoints, StallExemption, Transfers
from .purpose import Purpose, graph_nodes
from .subjects import Subjects

_PART = "loop timing"


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    loader: Iterable[Any]
    validation: bool  # the user has said so
    is_iterator: bool = False  # the user calls `next` on the loader itself, and never `iter`
    made_at: int = 0  # how many passes had begun by then
    mode: Mode | None = None  # once it has begun
    number: int = 0
    batches: int = 0


class HandLoop:
    """At most one pass of each mode leads. The others, as in `zip`, only have their fetch timed."""

    def __init__(self, fit: RunMonitor, subjects: Subjects) -> None:
        self._fit = fit
        self._purpose = Purpose(subjects.models, bool(subjects.optimizers))
        self._transfers = Transfers(fit, subjects.compiled)
        self._pid = os.getpid()
        self._leading: dict[Mode, Pass] = {}
        self._lengths: dict[Mode, int] = {}  # of the latest whole pass; `len` is the user's code
        self._begun = self._epochs = self._epoch_first_step = 0
        self._open: Pass | None = None  # whose step is under way
        self._batch: object = None
        self._nodes: int | None = None
        self._failure: FindingError | None = None

    def attach(self) -> None:
        Checkpoints(self._fit, self.is_here).attach()
        StallExemption(
            self._fit, lambda: self._open is None or self._purpose.has_turned_to_eval
        ).attach()

    def is_here(self) -> bool:
        """Whether the caller is the training thread of a fit that is under way."""
        fit = self._fit
        here = threading.get_ident() == fit.timer.thread and os.getpid() == self._pid
        return here and not fit.finished

    def iterate(self, one: Pass) -> Iterator[Any]:
        """Start the loader, which starts its workers."""
        one.made_at = self._begun
        validation = one.validation or self._validates(one)
        with self._fit.timed(*(("input", "validation") if validation else ("epoch-start",))):
            return cast(Iterator[Any], one.loader) if one.is_iterator else iter(one.loader)

    def next(self, one: Pass, batches: Iterator[Any]) -> Any:
        """May raise `FindingError`."""
        fit = self._fit
        self.raise_if_failing()
        if not self.is_here():
            return next(batches)
        if one is not self._open and not self._take_lead(one):
            with fit.fetching:
                return next(batches)
        self._end_step()
        if one.mode == "validation" and not one.validation and self._guessed_wrong():
            self._end_validation()
            self._begin(one, "train")
        try:
            with fit.fetching:
                batch = next(batches)
        except StopIteration:
            self._end_pass(one, whole=True)
            raise
        self._begin_step(one, batch)
        return batch

    def leave(self, one: Pass) -> None:
        """The loop has dropped its iterator: for `break`, or because an exception is on its way.

        Only what follows tells which, so the epoch stays open until then.
        """
        if one.mode is None or self._leading.get(one.mode) is not one or not self.is_here():
            return
        try:
            if self._open is one:
                self._cut_step()
            self._end_pass(one, whole=False)
        except FindingError as error:  # a finalizer cannot raise
            self._failure = error

    def close(self, failed: bool) -> None:
        """The `with` block ends. Unless it `failed`, this may raise `FindingError`."""
        self._fit.guard.always(_PART, self._transfers.release)
        if not failed:
            self.raise_if_failing()
            if self.is_here():
                self._cut_step()
                self._end_validation()
                self._end_epoch()

    def raise_if_failing(self) -> None:
        if self._failure:
            failure, self._failure = self._failure, None
            raise failure

    def _validates(self, one: Pass) -> bool:
        return bool(self._fit.guard.run(_PART, self._purpose.validates, one.loader))

    def _guessed_wrong(self) -> bool:
        return bool(self._fit.guard.run(_PART, self._purpose.guessed_wrong))

    def _take_lead(self, one: Pass) -> bool:
        mode = one.mode or ("validation" if one.validation or self._validates(one) else "train")
        leader = self._leading.get(mode)
        if leader is not one and leader is not None and one.made_at < leader.number:
            return False
        self._cut_step()
        if mode == "train":
            self._end_validation()
        if leader is not one:
            self._begin(one, mode)
        return True

    def _begin(self, one: Pass, mode: Mode) -> None:
        fit = self._fit
        self._end_validation()
        if mode == "train" or "train" not in self._leading:
            self._end_epoch()
        self._begun += 1
        one.mode = mode
        one.number = self._begun
        self._leading[mode] = one
        fit.describe_input(mode, lambda: one.loader, batches=self._lengths.get(mode))
        if mode == "validation":
            fit.validation_begin()
        elif not fit.in_epoch:
            self._epoch_first_step = fit.steps.done["train"]
            fit.epoch_begin(self._epochs)

    def _begin_step(self, one: Pass, batch: object) -> None:
        fit = self._fit
        fit.guard.run(_PART, self._transfers.watch, batch, not one.batches)
        self._open = one
        self._batch = batch
        self._nodes = graph_nodes()
        one.batches += 1
        fit.step_begin(one.mode or "train", batch)

    def _end_step(self) -> None:
        one, batch, self._open, self._batch = self._open, self._batch, None, None
        if one is not None:
            fit = self._fit
            fit.guard.always(_PART, self._transfers.release)
            if one.batches == 1 and one.mode == "train":
                fit.guard.run(_PART, self._purpose.note_training, one.loader)
            fit.step_end(batch)

    def _cut_step(self) -> None:
        """A `break` may come before the step's work or after it."""
        one = self._open
        if one and one.mode == "train" and self._nodes is not None and self._nodes == graph_nodes():
            self._fit.step_abandon()
        self._end_step()

    def _end_pass(self, one: Pass, whole: bool) -> None:
        if whole and one.mode:
            self._lengths[one.mode] = one.batches
        if one.mode == "validation":
            self._end_validation()
        else:
            self._leading.pop("train", None)
            if whole:
                self._end_epoch()
            else:
                self._fit.steps_are_over()

    def _end_validation(self) -> None:
        if self._leading.pop("validation", None):
            self._fit.validation_end()

    def _end_epoch(self) -> None:
        """A pass with no step, such as a look at the first batch, is no epoch of its own."""
        fit = self._fit
        if fit.in_epoch and fit.steps.done["train"] > self._epoch_first_step:
            self._epochs += 1
            fit.epoch_end()
            fit.say_epoch()
