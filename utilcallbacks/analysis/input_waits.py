"""Divides the GPU's waits for batches between a slow pipeline and the start of each pass."""

from typing import NamedTuple

from ..records.base import Mode
from ..records.setup import CACHE_FILL, PASS_START
from ..records.thresholds import LIMITS
from ..records.timing import PhaseTime
from .idle_time import IdleTimeModel, severity
from .input_supply import batches_made_between_steps, recurring_steps, works_in_background

# An epoch's first batch is late only if it takes this many times a batch's usual wait.
MIN_START_FACTOR = 1.25
# Starting a validation waits at most this often: for its iterator, its first batch, and the next.
MAX_WAITS_AT_START = 3


class InputWaits(NamedTuple):
    """Seconds of the steady run that removing each wait would give back."""

    train_s: float  # the usual wait for every batch, an epoch's first included
    validation_s: float
    epoch_start_s: float  # what the first batches took beyond that
    epochs: int


def input_waits(timing: IdleTimeModel) -> InputWaits:
    """Split the wait for an epoch's first batch into a batch's usual wait and the rest."""
    steady = timing.steady
    train_s = timing.gain_s(fetches(timing, "train"))
    starting_s = timing.gain_s(timing.phases_of("epoch-start"))
    pipeline = timing.run.pipeline("train")
    epochs = steady.epoch_starts + 1
    steps, steps_s = recurring_steps(timing)
    first_batches = 2 if pipeline.reads_ahead else 1
    usual_s = train_s / batches_made_between_steps(timing)
    if works_in_background(timing, pipeline) and timing.share(train_s) >= LIMITS.warn_cost:
        # Nothing is prefetched yet, and each worker makes one batch at a time.
        usual_s = max(pipeline.workers or 1, first_batches) * (steps_s / steps or usual_s)
    else:
        usual_s *= first_batches
    stall_s = starting_s - usual_s * epochs
    if starting_s <= MIN_START_FACTOR * usual_s * epochs or not severity(timing.share(stall_s)):
        stall_s = 0
    if train_s:
        train_s += starting_s - stall_s
    return InputWaits(
        train_s=min(train_s, timing.idle_s),
        validation_s=timing.gain_s(fetches(timing, "validation")),
        epoch_start_s=stall_s,
        epochs=epochs,
    )


def fetches(timing: IdleTimeModel, mode: Mode) -> list[PhaseTime]:
    """The phases in which this mode waits for one batch after another, pass after pass."""
    starts = validation_starts(timing)
    phases = timing.phases_of("input", mode)
    return [phase for phase in phases if phase not in starts and phase.name != CACHE_FILL]


def validation_starts(timing: IdleTimeModel) -> list[PhaseTime]:
    """The phases of validation's input whose waits come once a pass, and not batch by batch."""
    pipeline = timing.run.pipeline("validation")
    passes = timing.steady.validations
    restarts = pipeline.workers and pipeline.persistent is False

    def is_start(phase: PhaseTime) -> bool:
        if phase.name == PASS_START:
            return True
        if phase.name == CACHE_FILL or not passes:
            return False
        if phase.waits > MAX_WAITS_AT_START * passes:
            return False
        # Workers that lag deliver together, so there would be a wait for each round of them.
        rounds = (pipeline.batches or 0) / (pipeline.workers or 1)
        return pipeline.kind == "arrays" or bool(restarts and rounds > 2 * phase.waits / passes)

    return [phase for phase in timing.phases_of("input", "validation") if is_start(phase)]
