"""Merges the findings of a job's ranks into one list: each once, with the ranks that have it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from ...analysis.ignoring import is_ignored, without_ignored
from ...analysis.job import JobView
from ...analysis.run import Run
from ...records.findings import Finding
from ...records.job import RankSummary
from .. import straggler
from ..core.parts import Attempt, directly
from ..core.policy import discounted, ranked, subject
from ..core.registry import rule_for, rules
from ..core.rule import JobCheck


def job_findings(
    run: Run, summaries: Sequence[RankSummary], attempt: Attempt = directly
) -> list[Finding]:
    """The findings that stand for the whole job, ranked.

    `summaries` are of the ranks that are known, and `run` is of the one that speaks for them.
    """
    job = JobView(summaries, run.start.world_size, run.hangs)
    # A straggler comes first, since what the other ranks' findings cost depends on it.
    lag = attempt("the straggler rule", straggler.find_lag, summaries)
    found = _merge_ranks(_standing_findings(job, lag))
    if lag and not is_ignored(lag.finding.code, run):
        found = _fold_into_straggler(found, lag)
    for rule in rules().values():
        for check in rule.job_checks:
            found += attempt(rule.part_of(check), _findings_of, check, job) or []
    return ranked(without_ignored(run, found))


def _findings_of(check: JobCheck, job: JobView) -> list[Finding]:
    return list(check.find(job))


def _standing_findings(job: JobView, lag: straggler.Lag | None) -> Iterator[tuple[int, Finding]]:
    """Each rank's findings that still stand once the whole job is in view, with that rank."""
    for summary in job.summaries:
        # A fix on a rank that waits gives back only what it saves beyond that wait.
        waiting = lag.waiting.get(summary.rank, 0) if lag else 0
        for finding in summary.notes.findings:
            stands = rule_for(finding.code).stands_in_job(finding, summary, job)
            if stands and (kept := discounted(finding, waiting)):
                yield summary.rank, kept


def _merge_ranks(pairs: Iterable[tuple[int, Finding]]) -> list[Finding]:
    """One finding for each subject, with the wording and cost of the rank that has it worst."""
    groups: dict[object, list[tuple[int, Finding]]] = defaultdict(list)
    for rank, finding in pairs:
        cause = finding.cause if rule_for(finding.code).splits_job_by_cause else None
        groups[subject(finding), cause].append((rank, finding))
    merged = []
    for group in groups.values():
        worst = [pair for pair in group if pair[1].severity == "warning"] or group
        _, finding = max(worst, key=lambda pair: (pair[1].cost or 0, -pair[0]))
        merged.append(replace(finding, ranks=sorted({rank for rank, _ in worst})))
    return merged


def _fold_into_straggler(found: list[Finding], lag: straggler.Lag) -> list[Finding]:
    """Add the `straggler` finding, in place of the slow ranks' finding that it quotes."""
    slow = set(lag.finding.ranks or ())
    kept = [lag.finding]
    for finding in found:
        if not slow.issuperset(finding.ranks or ()):
            kept.append(finding)
            continue
        rule = rule_for(finding.code)
        is_quoted = lag.because and subject(finding) == subject(lag.because)
        if rule.only_for_cost and (is_quoted or rule.is_fallback):
            continue
        # The job gains nothing more once the slow ranks have caught up with the others.
        if capped := discounted(finding, (finding.cost or 0) - (lag.finding.cost or 0)):
            kept.append(capped)
    return kept
