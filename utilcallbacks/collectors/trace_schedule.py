"""Which steps have their ops traced."""

import math

from ..records.base import Mode
from ..records.thresholds import LIMITS

_EVERY_EPOCH_UNTIL = 10
_THINNING = 1.2  # after that, each traced epoch's number is this many times the last one's
_MIN_GAP_STEPS = 20


class Schedule:
    """One training and one validation step in an epoch that is due."""

    def __init__(self) -> None:
        # The step count from which the next trace of each mode is due.
        self.due: dict[Mode, float] = {"train": math.inf, "validation": math.inf}
        self._epochs = self._next_epoch = 0
        self._validate = False
        self._interim_due_s = 0.0
        self._started: dict[Mode, int] = {}
        self._step_s: float | None = None
        self._gap = _MIN_GAP_STEPS
        self._changed_at = 0
        self._last_step = math.inf

    def expect(self, steps: int) -> None:
        """The fit has at most this many steps of each mode, so a trace must not wait for more."""
        self._last_step = steps - 1

    def epoch_begin(self, done: int) -> None:
        offset = self._offset("train", done, None)
        if self._epochs >= self._next_epoch:
            early = self._epochs + 1 < _EVERY_EPOCH_UNTIL
            self._next_epoch = self._epochs + 1 if early else math.ceil(self._epochs * _THINNING)
            self.again(done + offset)
        self._epochs += 1

    def validation_begin(self, done: int, batches: int | None) -> None:
        offset = self._offset("validation", done, batches)
        if self._validate:
            self._validate = False
            self.due["validation"] = min(self.due["validation"], done + offset, self._last_step)

    def again(self, done: int) -> None:
        """Trace the next training step, and one in the next validation."""
        earliest = max(done, LIMITS.warm_up_steps - 1)
        self.due["train"] = min(self.due["train"], earliest, self._last_step)
        self._validate = True

    def interim(self, done: int, elapsed_s: float) -> None:
        """An epoch that goes on and on is traced as if each interim line began a new one."""
        if elapsed_s >= self._interim_due_s:
            self._interim_due_s = elapsed_s * _THINNING
            self.again(done)

    def traced(self, mode: Mode) -> None:
        self.due[mode] = math.inf

    def note_step_time(self, seconds: float, done: int) -> bool:
        """Whether the step time has changed, which asks for a trace. Each time it waits longer."""
        before = self._step_s or seconds
        changed = abs(seconds - before) > LIMITS.step_change * before
        if changed and done - self._changed_at < self._gap:
            return False
        self._step_s = seconds if changed else before
        if changed:
            self._changed_at = done
            self._gap = int(self._gap * 1.5)
            self.again(done)
        return changed

    def _offset(self, mode: Mode, done: int, length: int | None) -> int:
        """Not the first or last step, which users treat specially, and not always the same one."""
        if mode in self._started:
            length = done - self._started[mode]
        self._started[mode] = done
        if length is not None and length < 2:
            return 0
        return max(min(1 + self._epochs % 3, (length or 0) - 2), 1)
