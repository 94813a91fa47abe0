"""The verdict's sentence about how busy the GPU was, and over what time."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from ...analysis.run import Run
from ...records.events import busy_pct
from ...records.job import RankSummary
from ...records.units import duration

_BUSY_DIFFERS_PCT = 3
_MIN_COVERED_SHARE = 0.9  # of the run, for a figure to stand for all of it
_DRIVER_DELAY_S = 3.0  # the start and the end of any run may go unmeasured for this long


class _Busy(NamedTuple):
    pct: float
    seconds: float

    def __str__(self) -> str:
        return f"{self.pct:.0f}% of {duration(self.seconds)}"


def how_busy(run: Run, job: Sequence[RankSummary]) -> str:
    """The sentence, or "" if nothing is known."""
    figures = _figures(run, job)
    is_estimate = run.util_is_estimate or any(rank.standing.util_is_estimate for rank in job)
    return figures and f"{figures}{' (estimate)' if is_estimate else ''}."


def _figures(run: Run, job: Sequence[RankSummary]) -> str:
    """The share of the whole run, as in its epochs, and that of the steady time if it differs."""
    by_rank = {r.rank: r.standing.util_pct for r in job if r.standing.util_pct is not None}
    if len(by_rank) > 1:
        return _how_busy_in_job(run, by_rank)
    if part := _measured_part(run):
        return f"The GPU was busy {part}, all that was measured of {duration(_running_s(run))}"
    whole = whole_busy(run)
    steady = run.steady_util_pct
    if whole is None:
        return "" if steady is None else f"The GPU was busy {steady:.0f}% after warm-up"
    if steady is None or abs(steady - whole.pct) < _BUSY_DIFFERS_PCT:
        return f"The GPU was busy {whole}"
    return f"The GPU was busy {whole}, and {steady:.0f}% leaving out warm-up, compiling and tracing"


def whole_busy(run: Run) -> _Busy | None:
    """How busy the GPU was over the whole run, if that is known."""
    if run.util_is_stuck or _measured_part(run):
        return None
    return _busy_in_epochs(run) or _busy_in_windows(run)


def _measured_part(run: Run) -> _Busy | None:
    """The time that has readings, if much of the run has none, as when the driver stopped."""
    pct = run.whole_util_pct
    measured_s = max((use.measured_s for use in run.uses.values()), default=0)
    if pct is None or measured_s >= _MIN_COVERED_SHARE * _running_s(run) - _DRIVER_DELAY_S:
        return None
    return _Busy(pct, measured_s)


def _running_s(run: Run) -> float:
    return run.elapsed_s - run.suspended_s


def _how_busy_in_job(run: Run, by_rank: Mapping[int, float]) -> str:
    whole = _busy_in_epochs(run) if run.leads and not _measured_part(run) else None
    lowest = min(by_rank, key=lambda rank: by_rank[rank])
    return (
        f"The GPUs were busy {f'{whole}, and ' if whole else ''}{fmean(by_rank.values()):.0f}% "
        f"after warm-up (lowest {by_rank[lowest]:.0f}%, rank {lowest})"
    )


def _busy_in_epochs(run: Run) -> _Busy | None:
    """The mean of the epochs' figures by their lengths, if those stand for the whole run."""
    seconds = busy = ended_s = 0.0
    for epoch in run.epochs:
        if (pct := busy_pct(epoch.metrics)) is not None:
            seconds += epoch.end_s - ended_s
            busy += pct * (epoch.end_s - ended_s)
        ended_s = epoch.end_s
    # After a job's last epoch, its leader may only have waited for the other ranks.
    whole_s = ended_s if run.leads and run.end and run.end.outcome == "finished" else run.elapsed_s
    if seconds <= _MIN_COVERED_SHARE * whole_s or run.suspended_s:
        return None
    return _Busy(busy / seconds, whole_s)


def _busy_in_windows(run: Run) -> _Busy | None:
    pct = run.whole_util_pct
    return None if pct is None else _Busy(pct, _running_s(run))
