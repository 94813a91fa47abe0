"""Moved."""

from collections.abc import Sequence

from ...analysis.job import JobView
from ...records.findings import Finding
from ...records.job import Summary
from ..communication_bound import check
from ..straggler import Lag
from ..straggler import find_lag as straggler

__all__ = ["Lag", "communication", "straggler"]


def communication(summaries: Sequence[Summary], missing: Sequence[int]) -> Finding | None:
    return next(check(JobView(summaries, len(summaries) + len(missing), ())), None)
