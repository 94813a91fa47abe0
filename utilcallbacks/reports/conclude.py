"""From evidence to a report, in the same way during a fit and from its records."""

from collections.abc import Sequence
from pathlib import Path

from ..analysis.run import Run
from ..distributed.merge import job_findings, rank_rows
from ..distributed.summary import summarize
from ..records.findings import Finding, Verdict
from ..records.job import Summary
from ..rules.attempt import Attempt
from ..rules.verdict import verdict
from .report import RunReport

_NO_VERDICT = Verdict("unknown", None, "the monitor failed to reach a verdict.")
_JOB = "the rules about the job"


def conclude(
    run: Run, own: list[Finding], others: Sequence[Summary], attempt: Attempt, path: Path | None
) -> RunReport:
    """`own` are the findings of `run`, and `others` the other ranks of its job that are known."""
    findings = own
    ranks = []
    if run.start.world_size > 1 and (summary := attempt(_JOB, summarize, run, own)):
        ranks = sorted([summary, *others], key=lambda rank: rank.rank)
        merged = attempt(_JOB, job_findings, run, ranks, attempt)
        findings = own if merged is None else merged
    summed = attempt("the verdict", verdict, run, findings, ranks) or _NO_VERDICT
    report = RunReport(run, findings, summed, path)
    if ranks:
        report.ranks = attempt(_JOB, rank_rows, ranks, run.start.world_size) or []
    return report
