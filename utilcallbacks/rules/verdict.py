"""The run in one line."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from ..analysis.idle_time import IdleTimeModel
from ..analysis.run import Run
from ..distributed.merge import missing
from ..records.findings import Finding, RanOn, Verdict
from ..records.job import Summary
from ..records.thresholds import LIMITS
from ..records.units import coverage, percent, plural, ranks
from .unjudged import has_unjudged_cpu_work

_ENDINGS = {"failed": "Stopped by {error}.", "interrupted": "Interrupted.", "finished": ""}


def verdict(run: Run, findings: Sequence[Finding], job: Sequence[Summary] = ()) -> Verdict:
    """`findings` are the ones that stand, ranked. `job` has the known ranks of the run's job."""
    warnings = [finding for finding in findings if finding.severity == "warning"]
    ran_on = _ran_on(run, warnings, job)
    costly = [f for f in warnings if (f.cost or 0) >= LIMITS.warn_cost]
    top = max(costly, key=lambda finding: finding.cost or 0, default=None)
    parts = [_where(run, ran_on, job), _busy(run, job)]
    if top:
        cause = f"/{top.cause}" if top.cause else ""
        on = f" on {ranks(top.ranks)}" if top.ranks and len(top.ranks) < len(job) else ""
        parts.append(
            f"Held back most by {top.code}{cause}{on}, at about {top.cost:.0%} of the run."
        )
    elif warnings:
        parts.append(f"{plural(len(warnings), 'warning')}.")
    elif run.on_gpu and not IdleTimeModel(run).judged:
        parts.append("Too short to judge its speed.")
    silent = any(card.unanswered for card in run.cards)
    if unseen := run.unseen[:3] + ["the card's readings, as its driver had not answered"] * silent:
        parts.append(f"Not seen: {'; '.join(unseen).rstrip('.')}.")
    if job and (absent := missing(job, run.start.world_size)):
        parts.append(f"Missing: {ranks(absent)}.")
    if run.end:
        parts.append(_ENDINGS[run.end.outcome].format(error=run.end.error))
    parts += _other_endings(run, job)
    return Verdict(ran_on, top.code if top else None, " ".join(filter(None, parts)))


def _ran_on(run: Run, warnings: Sequence[Finding], job: Sequence[Summary]) -> RanOn:
    on_gpu = {rank.standing.on_gpu for rank in job} | {run.on_gpu if run.placement else None}
    if True not in on_gpu:
        return "cpu" if False in on_gpu else "unknown"
    # The ranks' own findings count even if the rule that merges them has failed.
    found = [*warnings, *(finding for rank in job for finding in rank.notes.findings)]
    codes = {f.code for f in found if f.severity == "warning"}.difference(run.start.ignore)
    unjudged = has_unjudged_cpu_work(run) or any(rank.notes.unjudged_cpu_work for rank in job)
    return "mixed" if False in on_gpu or codes & {"cpu-op", "cpu-tensor"} or unjudged else "gpu"


def _where(run: Run, ran_on: RanOn, job: Sequence[Summary]) -> str:
    if run.start.adapter == "command":
        return (
            "the program was watched from outside, so the placement of its weights and ops was "
            "not seen."
        )
    if ran_on == "unknown":
        return "the weights could not be read, so where it ran is not known."
    who = f"{coverage(len(job), run.start.world_size)} " if job else ""
    if ran_on == "cpu":
        return f"{who}ran on the CPU: 0% of the weights were on a GPU."
    trace = run.traces.get("train")
    weights = _least(
        run.placement.on_gpu_pct if run.placement else None,
        (r.standing.weights_on_gpu_pct for r in job),
    )
    ops = _least(
        trace.on_gpu_pct if trace else None, (rank.standing.ops_on_gpu_pct for rank in job)
    )
    evidence = f"{percent(weights or 0)} of weights"
    if ops is not None:
        evidence += f" and {percent(ops)} of ops"
    mixed = ", with some work on the CPU" if ran_on == "mixed" else ""
    return f"{who}ran on the GPU{mixed} ({evidence} there)."


def _least(own: float | None, others: Iterable[float | None]) -> float | None:
    return min((value for value in (own, *others) if value is not None), default=None)


def _busy(run: Run, job: Sequence[Summary]) -> str:
    by_rank = {r.rank: r.standing.util_pct for r in job if r.standing.util_pct is not None}
    if len(by_rank) < 2:
        util = next(iter(by_rank.values()), run.util_pct)
        return "" if util is None else f"GPU busy {util:.0f}% of the time."
    lowest = min(by_rank, key=lambda rank: by_rank[rank])
    return (
        f"GPUs busy {fmean(by_rank.values()):.0f}% of the time "
        f"(lowest {by_rank[lowest]:.0f}%, rank {lowest})."
    )


def _other_endings(run: Run, job: Sequence[Summary]) -> list[str]:
    """The ranks that ended in another way than this one."""
    own = (run.end.outcome, run.end.error) if run.end else (None, None)
    by_ending: dict[str, list[int]] = {}
    for rank in job:
        outcome = rank.standing.outcome
        error = rank.standing.error
        if outcome != "finished" and (outcome, error) != own:
            ending = f"stopped by {error}" if outcome else "not seen to finish"
            by_ending.setdefault(ending, []).append(rank.rank)
    return [f"{ranks(who).capitalize()}: {ending}." for ending, who in by_ending.items()]
