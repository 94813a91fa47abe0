"""Answers questions about a finding from the policy of its rule."""

from collections.abc import Collection, Hashable, Iterable

from msgspec.structs import replace

from ...analysis.idle_time import severity
from ...analysis.run import Run
from ...records.findings import Finding
from ...records.thresholds import LIMITS
from .registry import rule_for
from .rule import Subject
from .settling import Progress


def subject(finding: Finding) -> Subject:
    """What makes it the same finding later in the fit, or on another rank."""
    return (finding.code, *rule_for(finding.code).subject(finding))


def identity(finding: Finding) -> Hashable:
    """What the log shows only once: a subject, at one severity, blaming one rank."""
    blames_rank = rule_for(finding.code).blames_one_rank
    rank = finding.ranks[0] if finding.ranks and blames_rank else None
    return subject(finding), finding.severity, rank


def is_settled(finding: Finding, run: Run, traces_ops: bool) -> bool:
    """Whether more evidence could no longer take it back, or merge it into another finding."""
    return rule_for(finding.code).is_settled(finding, Progress(run, traces_ops))


def fails(finding: Finding, named: Collection[str]) -> bool:
    """Whether `fail_on`, holding the names in `named`, raises for this finding."""
    rule = rule_for(finding.code)
    if finding.severity != "warning":
        return rule.fails_as_info and finding.code in named
    by_cause = rule.fails_by_cause and finding.cause in named
    return "warning" in named or finding.code in named or by_cause


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Warnings before info findings, and each by cost. What ended the run comes first."""

    def position(finding: Finding) -> tuple[bool, bool, float]:
        ends_run = rule_for(finding.code).ends_run
        return finding.severity != "warning", not ends_run, -(finding.cost or 0)

    return sorted(findings, key=position)


def discounted(finding: Finding, by: float) -> Finding | None:
    """The finding with its cost lowered by this much, or None if too little of it is left."""
    if not finding.cost or by <= 0:
        return finding
    rule = rule_for(finding.code)
    cost = round(max(finding.cost - by, 0), 4)
    if not rule.only_for_cost or finding.cost < LIMITS.mention_cost:
        return replace(finding, cost=cost)
    level = severity(cost)
    if level is None or cost < rule.min_cost:
        return None
    return replace(finding, cost=cost, severity=level if finding.severity == "warning" else "info")
