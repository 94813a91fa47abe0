"""Decides which steps have their ops traced."""

import math

from ..records.base import Mode
from ..records.thresholds import LIMITS
from ..runtime.backoff import Backoff, share_of

_EVERY_EPOCH_UNTIL = 10
_GAP_SHARE = 0.2  # after that, the gap between two traces is this share of the run so far
_FIRST_CHANGE_GAP_STEPS = 20


class TraceSchedule:
    """Picks one training step and one validation step in each epoch that is due.

    `due` has the step count of each mode from which its next trace is wanted.
    """

    def __init__(self) -> None:
        self.due: dict[Mode, float] = {"train": math.inf, "validation": math.inf}
        self._epochs = 0
        self._next_epoch = 0
        self._traces_validation = False
        self._interim_due_s = 0.0
        self._first_step: dict[Mode, int] = {}
        self._last_step = math.inf
        self._step_s: float | None = None
        self._changed_at_step = 0
        self._change_gap = Backoff(first=_FIRST_CHANGE_GAP_STEPS, factor=1.5)

    def expect(self, steps: int) -> None:
        """The fit may end after this many steps of each mode, so a trace must not wait for more."""
        self._last_step = min(self._last_step, steps - 1)

    def epoch_begin(self, done: int, may_trace: bool = True) -> None:
        offset = self._offset("train", done, None)
        if may_trace and self._epochs >= self._next_epoch:
            early = self._epochs + 1 < _EVERY_EPOCH_UNTIL
            gap = 1 if early else share_of(self._epochs, _GAP_SHARE, 1, math.inf)
            self._next_epoch = math.ceil(self._epochs + gap)
            self.trace_from(done, offset)
        self._epochs += 1

    def validation_begin(self, done: int, batches: int | None) -> None:
        offset = self._offset("validation", done, batches)
        if self._traces_validation:
            self._traces_validation = False
            self.due["validation"] = min(self.due["validation"], done + offset, self._last(done))

    def interim(self, done: int, elapsed_s: float) -> None:
        """A very long epoch is traced as if each interim line began a new one."""
        if elapsed_s >= self._interim_due_s:
            self._interim_due_s = elapsed_s + share_of(elapsed_s, _GAP_SHARE, 0, math.inf)
            self.trace_from(done)

    def traced(self, mode: Mode, done: int) -> None:
        """A step that still sets things up is traced again, if the run goes on for long enough."""
        settled = LIMITS.warm_up_steps - 1
        is_early = mode == "train" and self._last_step <= done < settled
        self.due[mode] = settled if is_early else math.inf

    def note_step_time(self, seconds: float, done: int) -> bool:
        """Returns whether the step time has changed, which asks for a trace.

        Each change makes it wait longer before it heeds the next.
        """
        self._step_s = self._step_s or seconds
        changed = abs(seconds - self._step_s) > LIMITS.step_change * self._step_s
        if not changed or done - self._changed_at_step < int(self._change_gap.gap):
            return False
        self._step_s = seconds
        self._changed_at_step = done
        self._change_gap.advance()
        self.trace_from(done)
        return True

    def trace_from(self, done: int, offset: int = 0) -> None:
        """Asks for the training step `offset` after `done`, and for one in the next validation."""
        earliest = max(done + offset, LIMITS.warm_up_steps - 1)
        self.due["train"] = min(self.due["train"], earliest, self._last(done))
        self._traces_validation = True

    def _last(self, done: int) -> float:
        """The step that is expected to be the last, unless the run has gone past it."""
        return self._last_step if done <= self._last_step else math.inf

    def _offset(self, mode: Mode, done: int, length: int | None) -> int:
        """Which step of a pass to trace.

        It is not the first or the last, which users treat specially, and not always the same one.
        """
        if mode in self._first_step:
            length = done - self._first_step[mode]
        self._first_step[mode] = done
        if length is not None and length < 2:
            return 0
        return max(min(1 + self._epochs % 3, (length or 0) - 2), 1)
