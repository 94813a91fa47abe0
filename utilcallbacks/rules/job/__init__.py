"""The rules for a job of several processes: each rank's summary, and all of them merged."""

from .merge import job_findings, rank_rows
from .summary import summarize

__all__ = ["job_findings", "rank_rows", "summarize"]
