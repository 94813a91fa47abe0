"""The findings of all ranks as one list: each once, with the ranks that have it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from ..analysis.run import Run
from ..records.findings import Finding, RankReport, ranked, subject
from ..records.job import Hang, Summary
from ..rules.attempt import Attempt, directly
from ..rules.job.balance import Lag, communication, straggler
from ..rules.job.waiting import BY_COST, cheaper
from .hang import hang_finding


def job_findings(
    run: Run, summaries: Sequence[Summary], attempt: Attempt = directly
) -> list[Finding]:
    """`summaries` are of the ranks that are known, and `run` is of the one that speaks for them."""
    hangs = run.hangs
    ignore = run.start.ignore
    world_size = run.start.world_size
    lag = attempt("the straggler rule", straggler, summaries)
    pairs = list(_own(summaries, lag, hangs))
    found = _merged(pairs)
    if lag and "straggler" not in ignore:
        found = _with_straggler(found, lag)
    absent = missing(summaries, world_size)
    found += filter(
        None, [attempt("the communication-bound rule", communication, summaries, absent)]
    )
    firsts = {(h.ranks, h.state in ("behind", "together") and h.stall.site): h for h in hangs[::-1]}
    told = (hang for hang in firsts.values() if hang.state != "excused")
    found += filter(None, (attempt("the rule about hangs", hang_finding, hang) for hang in told))
    return ranked(finding for finding in found if finding.code not in ignore)


def missing(summaries: Sequence[Summary], world_size: int) -> list[int]:
    known = {summary.rank for summary in summaries}
    return [rank for rank in range(world_size) if rank not in known]


def rank_rows(summaries: Sequence[Summary], world_size: int) -> list[RankReport]:
    """A row for each rank, known or not."""
    rows = {
        s.rank: RankReport(
            rank=s.rank,
            host=s.notes.host,
            devices=s.notes.devices,
            util_pct=s.standing.util_pct,
            step_ms=s.standing.step_ms,
            input_wait_pct=s.standing.input_wait_pct,
            mem_peak_mib=s.standing.mem_peak_mib,
            wait_pct=None if s.standing.held is None else round(100 * s.standing.held, 2),
            outcome=s.standing.outcome or "unfinished",
        )
        for s in summaries
    }
    return [rows.get(rank) or RankReport(rank=rank, missing=True) for rank in range(world_size)]


def _own(
    summaries: Sequence[Summary], lag: Lag | None, hangs: Sequence[Hang]
) -> Iterator[tuple[int, Finding]]:
    """Each rank's findings that still stand once the whole job is in view."""
    tenants = Counter((s.notes.host, card) for s in summaries for card in s.notes.card_ids)
    visitors = Counter(
        s.notes.host for s in summaries if any(f.code == "stray-context" for f in s.notes.findings)
    )
    hanging = {rank for hang in hangs for rank in hang.ranks}
    for summary in summaries:
        notes = summary.notes
        mates = max((tenants[notes.host, card] - 1 for card in notes.card_ids), default=0)
        # A fix on a rank that waits gives back only what it saves beyond that wait.
        lead = lag.leads.get(summary.rank, 0) if lag else 0
        hung = summary.rank in hanging  # which explains its idle time
        for finding in notes.findings:
            if finding.code == "gpu-shared" and 0 < notes.strangers <= mates:
                continue  # where the driver hides PIDs, a rank takes the job's others for strangers
            idle = finding.code == "gpu-shared" and finding.cost is None
            if idle and 0 < notes.strangers <= mates + visitors[notes.host]:
                continue
            if (finding.code == "stalled" and hangs) or (finding.code == "small-steps" and hung):
                continue
            if kept := cheaper(finding, lead):
                yield summary.rank, kept


def _merged(pairs: Iterable[tuple[int, Finding]]) -> list[Finding]:
    """The wording and the cost are those of the rank that has it worst."""
    groups: dict[object, list[tuple[int, Finding]]] = defaultdict(list)
    for rank, finding in pairs:
        apart = finding.cause if finding.code in ("gpu-not-used", "memory-pressure") else None
        groups[subject(finding), apart].append((rank, finding))
    merged = []
    for group in groups.values():
        worst = [pair for pair in group if pair[1].severity == "warning"] or group
        _, finding = max(worst, key=lambda pair: (pair[1].cost or 0, -pair[0]))
        merged.append(replace(finding, ranks=sorted({rank for rank, _ in worst})))
    return merged


def _with_straggler(found: list[Finding], lag: Lag) -> list[Finding]:
    """What makes a rank slow is told in the `straggler` finding, and costs the job no more."""
    slow = set(lag.finding.ranks or ())
    cost = lag.finding.cost or 0
    kept = [lag.finding]
    for finding in found:
        if not slow.issuperset(finding.ranks or ()):
            kept.append(finding)
            continue
        # The job gains nothing once the slow ranks have caught up with the others.
        capped = cheaper(finding, (finding.cost or 0) - cost)
        told = lag.because and subject(finding) == subject(lag.because)
        if capped and not (finding.code in BY_COST and (told or finding.code == "small-steps")):
            kept.append(capped)
    return kept
