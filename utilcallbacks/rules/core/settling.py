"""The usual answers to whether a finding is settled, and so can be logged during the fit.

A finding is logged only once. It is settled when more evidence could no longer take it back or
merge it into another. One that never settles is logged at the end.
"""

from typing import NamedTuple

from ...analysis.run import Run
from ...records.findings import Finding
from ...records.thresholds import LIMITS

# A finding that rests on something not having happened needs this much steady time.
LONG_WAIT_S = 10.0
# After this much steady time, noise no longer takes a cost back under `warn_cost`.
SETTLED_AFTER_S = 30.0
# Where an update's batches are fetched at once, costs swing in the course of each update. After
# this many, that is three points at most.
MIN_UPDATES = 8


class Progress(NamedTuple):
    """How far a fit has got."""

    run: Run
    traces_ops: bool  # the `trace_ops` option

    @property
    def steady_s(self) -> float:
        """The time since warm-up, compiles included."""
        steady = self.run.steady
        return steady.seconds + sum(compiled.seconds or 0 for compiled in steady.compiles.values())


def at_once(finding: Finding, progress: Progress) -> bool:
    """Settled as soon as it is found."""
    return True


def if_warning(finding: Finding, progress: Progress) -> bool:
    """Settled as soon as it is a warning."""
    return finding.severity == "warning"


def after_a_long_wait(finding: Finding, progress: Progress) -> bool:
    """Settled if it is still a warning after `LONG_WAIT_S`."""
    return finding.severity == "warning" and progress.steady_s >= LONG_WAIT_S


def when_cost_is_clear(finding: Finding, progress: Progress) -> bool:
    """Settled when it is a warning with a high cost after a short time, or after a long time."""
    is_high = (finding.cost or 0) >= LIMITS.certain_cost
    per_fetch = progress.run.pipeline("train").steps_per_fetch or 1
    still_swings = per_fetch > 1 and progress.run.steady.steps < MIN_UPDATES * per_fetch
    needed_s = LIMITS.certain_after_s if is_high and not still_swings else SETTLED_AFTER_S
    return finding.severity == "warning" and progress.steady_s >= needed_s
