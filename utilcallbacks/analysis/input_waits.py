"""Divides the GPU's waits for batches between a slow pipeline and the start of each epoch."""

from typing import NamedTuple

from ..records.base import Mode
from ..records.thresholds import LIMITS
from .idle_time import IdleTimeModel, severity

# An epoch's first batch is late only if it takes this many times a batch's usual wait.
MIN_START_FACTOR = 1.25


class InputWaits(NamedTuple):
    """Seconds of the steady run."""

    batches_s: float  # the usual wait for every batch, an epoch's first included
    mode: Mode  # in which most of that fell
    epoch_start_s: float  # what the first batches took beyond that
    epochs: int


def input_waits(timing: IdleTimeModel) -> InputWaits:
    """Split the wait for an epoch's first batch into a batch's usual wait and the rest."""
    steady = timing.steady
    train_s = timing.wait_s(timing.phases_of("input", "train"))
    validation_s = timing.wait_s(timing.phases_of("input", "validation"))
    starting_s = timing.wait_s(timing.phases_of("epoch-start"))
    workers = timing.run.pipeline("train").workers
    epochs = steady.epoch_starts + 1
    usual_s = train_s / max(timing.steps - steady.epoch_starts, 1)
    if workers and timing.share(train_s) >= LIMITS.warn_cost:
        usual_s = workers * (steady.step_s or usual_s)  # nothing is prefetched yet
    stall_s = starting_s - usual_s * epochs
    if starting_s <= MIN_START_FACTOR * usual_s * epochs or not severity(timing.share(stall_s)):
        stall_s = 0
    if train_s:
        train_s += starting_s - stall_s
    return InputWaits(
        batches_s=min(train_s + validation_s, timing.idle_s),
        mode="validation" if validation_s > train_s else "train",
        epoch_start_s=stall_s,
        epochs=epochs,
    )
