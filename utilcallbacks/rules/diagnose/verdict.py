"""The verdict: where the run trained and what held it back most, in a few sentences."""

from collections.abc import Iterable, Sequence

from ...analysis.idle_time import IdleTimeModel
from ...analysis.ignoring import is_ignored, without_ignored
from ...analysis.job import missing_ranks
from ...analysis.run import Run
from ...records.findings import Finding, RanOn, Verdict, cost_share
from ...records.job import RankSummary
from ...records.thresholds import LIMITS
from ...records.units import coverage, duration, percent, plural, ranks
from ..core.parts import ALL_RULES, OP_COSTS, OP_GROUPS, SPEED_RULES, TIME_SHARES
from ..core.registry import rule_for, rules
from .busy import how_busy

TOO_SHORT = "Too short to judge its speed."
UNWATCHED = "The GPU's waits could not be measured, so its speed is not fully judged."
_NO_STEPS = (
    "its steps, and so their speed, ops and input. Wrap what the loop runs over in monitor.epoch()"
)
_NO_LOADER = "the wait for input, as no DataLoader fed the steps"
_MAX_UNSEEN = 3
_SHARES_DIFFER = 0.03
_ENDINGS = {"failed": "Stopped by {error}.", "interrupted": "Interrupted.", "finished": ""}


def verdict(run: Run, findings: Sequence[Finding], job: Sequence[RankSummary] = ()) -> Verdict:
    """Sum up a run from the findings that stand. `job` has the known ranks of its job."""
    warnings = [finding for finding in findings if finding.severity == "warning"]
    ran_on = _ran_on(run, warnings, job)
    # Some findings warn for the time that is lost, though their fix's gain cannot be measured.
    costly = [
        finding
        for finding in warnings
        if (finding.cost or 0) >= LIMITS.warn_cost or rule_for(finding.code).only_for_cost
    ]
    top = max(costly, key=lambda finding: finding.cost or 0, default=None)
    sentences = [_where(run, ran_on, job), how_busy(run, job)]
    if top:
        sentences.append(_held_back_by(top, run, job))
    elif warnings:
        sentences.append(f"{plural(len(warnings), 'warning')}.")
    elif run.on_gpu and not IdleTimeModel(run, run.pooled).judged and not _missed_steps(run):
        sentences.append(TOO_SHORT)
    sentences.append(_how_judged(run))
    if run.suspended_s:
        sentences.append(
            f"It was suspended for about {duration(run.suspended_s)}, which is left out."
        )
    sentences.append(_not_seen(run))
    if job and (missing := missing_ranks(job, run.start.world_size)):
        sentences.append(f"Missing: {ranks(missing)}.")
    if run.end:
        sentences.append(_ENDINGS[run.end.outcome].format(error=run.end.error))
    sentences += _other_endings(run, job)
    return Verdict(ran_on, top.code if top else None, " ".join(filter(None, sentences)))


def has_unjudged_cpu_work(run: Run) -> bool:
    """Whether tensors or recurring ops were seen on the CPU, and a failure may have hidden that.

    This keeps a failed rule from turning `mixed` into `gpu`, so it uses none of the rules' code.
    """
    deciding = [rule for rule in rules().values() if rule.makes_mixed]
    # The costs are needed too: small work, and a library's, is a warning only by its cost.
    needed = {ALL_RULES, SPEED_RULES, OP_GROUPS, OP_COSTS, TIME_SHARES}
    needed.update(rule.part_of(check) for rule in deciding for check in rule.checks)
    if not any(failure.part in needed for failure in run.degraded):
        return False
    strays = run.worst_placement.strays if run.worst_placement else ()
    if any(not stray.offloaded for stray in strays) and not is_ignored("cpu-tensor", run):
        return True
    return any(
        rule_for(work.code).makes_mixed
        and work.cause != "offload"
        and not is_ignored(work.code, run, work.site, *work.related)
        for work in (seen.work for seen in run.work() if seen.recurs)
    )


def _ran_on(run: Run, warnings: Sequence[Finding], job: Sequence[RankSummary]) -> RanOn:
    on_gpu = {rank.standing.on_gpu for rank in job} | {run.on_gpu if run.placement else None}
    if True not in on_gpu:
        return "cpu" if False in on_gpu else "unknown"
    # The ranks' own findings count even if the rule that merges them has failed.
    found = [*warnings, *(finding for rank in job for finding in rank.notes.findings)]
    has_cpu_work = any(
        finding.severity == "warning" and rule_for(finding.code).makes_mixed
        for finding in without_ignored(run, found)
    )
    unjudged = has_unjudged_cpu_work(run) or any(rank.notes.unjudged_cpu_work for rank in job)
    return "mixed" if False in on_gpu or has_cpu_work or unjudged else "gpu"


def _where(run: Run, ran_on: RanOn, job: Sequence[RankSummary]) -> str:
    """The first sentence: where it ran, with the evidence."""
    if run.framework.watched_from_outside:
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
    weights = _lowest(
        run.placement.on_gpu_pct if run.placement else None,
        (rank.standing.weights_on_gpu_pct for rank in job),
    )
    ops = _lowest(
        trace.on_gpu_pct if trace else None, (rank.standing.ops_on_gpu_pct for rank in job)
    )
    evidence = f"{percent(weights or 0)} of weights"
    if ops is not None:
        evidence += f" and {percent(ops)} of ops"
    evidence += " there"
    left_out = [run.ops_not_counted, *(rank.standing.ops_not_counted for rank in job)]
    if ops is not None and (what := next(filter(None, left_out), None)):
        evidence += f"; {what} not counted"
    mixed = ", with some work on the CPU" if ran_on == "mixed" else ""
    return f"{who}ran on the GPU{mixed} ({evidence})."


def _lowest(own: float | None, others: Iterable[float | None]) -> float | None:
    return min((value for value in (own, *others) if value is not None), default=None)


def _how_judged(run: Run) -> str:
    timing = IdleTimeModel(run, run.pooled)
    if timing.is_blind and timing.judged:
        return UNWATCHED
    if run.pooled and timing.judged:
        return f"Its speed is judged over {run.pooled_runs:,} runs that are alike."
    return ""


def _held_back_by(top: Finding, run: Run, job: Sequence[RankSummary]) -> str:
    cause = f"/{top.cause}" if top.cause else ""
    on = f" on {ranks(top.ranks)}" if top.ranks and len(top.ranks) < len(job) else ""
    cost = "" if top.cost is None else f", at {cost_share(top)}{_which_time(top, run)}"
    return f"Held back most by {top.code}{cause}{on}{cost}."


def _which_time(top: Finding, run: Run) -> str:
    """A cost is a share of the steady time, and the ledger below it one of the whole run."""
    steady_s = IdleTimeModel(run).wall_s
    left_out = 1 - run.share_of_elapsed(steady_s)
    if top.began_late or run.pooled or (top.cost or 0) * left_out < _SHARES_DIFFER:
        return ""
    return f"'s steady time ({duration(steady_s)})"


def _missed_steps(run: Run) -> bool:
    """Whether a hand-written loop ran, and no loader or step of it was seen."""
    has_failed = run.end is not None and run.end.outcome == "failed"
    has_steps = run.warm_up.steps or run.steady.steps or run.pipelines
    return run.framework.runs_user_code_between_epochs and not (has_steps or has_failed)


def _not_seen(run: Run) -> str:
    unseen = [_NO_STEPS] if _missed_steps(run) else run.unseen[:_MAX_UNSEEN]
    if run.framework.runs_user_code_between_epochs and not run.steady.input_seen:
        unseen.append(_NO_LOADER)
    if any(gpu.unanswered for gpu in run.gpus):
        unseen.append("the card's readings, as its driver had not answered")
    return f"Not seen: {'; '.join(unseen).rstrip('.')}." if unseen else ""


def _other_endings(run: Run, job: Sequence[RankSummary]) -> list[str]:
    """A sentence for each way in which other ranks ended differently from this one."""
    own = (run.end.outcome, run.end.error) if run.end else (None, None)
    by_ending: dict[str, list[int]] = {}
    for rank in job:
        outcome = rank.standing.outcome
        error = rank.standing.error
        if outcome != "finished" and (outcome, error) != own:
            ending = f"stopped by {error}" if outcome else "not seen to finish"
            by_ending.setdefault(ending, []).append(rank.rank)
    return [f"{ranks(who).capitalize()}: {ending}." for ending, who in by_ending.items()]
