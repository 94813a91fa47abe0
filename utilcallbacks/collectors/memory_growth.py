"""Reads the memory in use right after some steps. Only such readings can be compared for growth."""

import math
from collections.abc import Callable

from ..records.base import Mode
from ..records.placement import Allocator, ValidationMemory
from ..records.thresholds import LIMITS

_CLOSELY_READ_EPOCHS = 10  # after these, there is one reading for each window
_GAP_OF_STEPS_SO_FAR = 6
_READINGS_AN_EPOCH = 9

Points = tuple[tuple[int, int], ...]  # each a step's number, and the bytes in use after it


class GrowthReadings:
    """Decides after which steps to read, and keeps the readings.

    `due` has the step count of each mode from which the next reading is wanted. `read_ram` is
    called at the end of each epoch, which is where the host's RAM can be compared.
    """

    def __init__(self, read: Callable[[], Allocator | None], read_ram: Callable[[], None]) -> None:
        self.due: dict[Mode, float] = {"train": 0, "validation": math.inf}
        self._read = read
        self._read_ram = read_ram
        self._epochs_ended = 0
        self._first_step: dict[Mode, int] = {"train": 0, "validation": 0}
        self._last_epoch_steps = 0
        self._points: dict[Mode, list[tuple[int, int]]] = {"train": [], "validation": []}

    def epoch_begin(self, done: int) -> None:
        self._last_epoch_steps = done - self._first_step["train"]
        self._first_step["train"] = done
        self.due["train"] = done

    def epoch_end(self, done: int, warm_up: bool) -> None:
        """An epoch too short for a reading of its own gets one here."""
        if not warm_up and done - self._first_step["train"] < 2:
            self.after_training_step(done, warm_up)
        self._read_ram()
        self._epochs_ended += 1

    def validation_begin(self, done: int) -> None:
        if not done:  # or training's latest peak would be set apart with validation's first step
            self._read()
        self._first_step["validation"] = done
        self.due["validation"] = done if self._reads_closely else math.inf

    def validation_end(self) -> ValidationMemory | None:
        """Returns the readings of the pass, if they are enough to show growth."""
        points = self.take("validation")
        return ValidationMemory(points) if len(points) >= LIMITS.growth_points else None

    def read_soon(self, done: int) -> None:
        """Asks for a reading after the next training step."""
        self.due["train"] = done

    def after_training_step(self, done: int, warm_up: bool) -> None:
        if not warm_up:
            self._add_point("train", done)
        in_epoch = done - self._first_step["train"]
        gap = max(in_epoch // _GAP_OF_STEPS_SO_FAR, self._last_epoch_steps // _READINGS_AN_EPOCH, 1)
        self.due["train"] = done + gap if self._reads_closely else math.inf

    def after_validation_step(self, done: int) -> None:
        in_pass = done - self._first_step["validation"]
        self._add_point("validation", in_pass)
        self.due["validation"] = done + max(in_pass // _GAP_OF_STEPS_SO_FAR, 1)

    def take(self, mode: Mode) -> Points:
        """Returns the readings since the last call."""
        points = tuple(self._points[mode])
        self._points[mode].clear()
        return points

    @property
    def _reads_closely(self) -> bool:
        return self._epochs_ended < _CLOSELY_READ_EPOCHS

    def _add_point(self, mode: Mode, step: int) -> None:
        if reading := self._read():
            self._points[mode].append((step, reading.in_use_bytes))
