"""Moved."""

from ..analysis.run import Run
from ..records.findings import Finding
from .monitor_degraded import degraded_finding

__all__ = ["degraded_finding", "degraded_findings"]


def degraded_findings(run: Run) -> list[Finding]:
    return [degraded_finding(failure) for failure in run.degraded]
