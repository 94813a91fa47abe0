"""Runs the rules on one process's evidence, stage by stage, with attribution in between."""

from collections.abc import Iterable

from ...analysis.ignoring import without_ignored
from ...analysis.op_costs import OpCosts
from ...analysis.op_groups import op_groups
from ...analysis.run import Run
from ...capabilities import engines, frameworks
from ...records.findings import Finding
from ...records.ops import HostWork
from ...records.thresholds import LIMITS
from ...records.units import duration
from ..core.context import Candidate, Context
from ..core.parts import OP_COSTS, OP_GROUPS, SPEED_RULES, TIME_SHARES, Attempt, directly
from ..core.policy import ranked
from ..core.registry import rule_for, rules
from ..core.rule import Check, Stage
from ..monitor_degraded import degraded_finding
from . import attribution
from .attribution import Pass

# These import modules when first called, which should not happen in the middle of a fit.
rules()
frameworks()
engines()


def diagnose(run: Run, attempt: Attempt = directly) -> list[Finding]:
    """The findings that stand: warnings first, then by cost. It reads only the record."""
    context = Context(run)
    _run_checks({Stage.DEVICE}, context, attempt)
    # A model that is on the CPU by mistake is one finding. All else would change with the fix.
    if not any(candidate.is_warning for candidate in context.candidates):
        context.candidates += attempt(SPEED_RULES, _speed_candidates, run, attempt) or []
    _run_checks({Stage.RUN}, context, attempt)
    return ranked(without_ignored(run, (candidate.finding for candidate in context.candidates)))


def failure_findings(run: Run) -> list[Finding]:
    """The findings about failed parts of the monitor alone, for when `diagnose` cannot be run."""
    return without_ignored(run, map(degraded_finding, run.degraded))


def steady_candidates(run: Run, attempt: Attempt) -> Context:
    """The candidates about the run's own steady time, with the evidence that each rests on."""
    context = Context(run)
    _judge_stretch(context, attempt)
    _run_passes(attribution.AFTER_STRETCH, context, attempt)
    return context


def _speed_candidates(run: Run, attempt: Attempt) -> list[Candidate]:
    """What slows the whole steady run, and its latest stretch if steps have become slower."""
    context = Context(run, run.pooled)
    if attempt(TIME_SHARES, lambda: context.timing) is None:
        _find_ops(context, None, attempt)
        return context.candidates
    _judge_stretch(context, attempt)
    _run_passes(attribution.AFTER_STRETCH, context, attempt)
    attempt("the rule about slowed steps", _add_late_faults, context, attempt)
    _run_passes(attribution.LAST, context, attempt)
    return context.candidates


def _judge_stretch(context: Context, attempt: Attempt) -> None:
    """Find what slows the stretch of time that `context` covers."""
    timing = context.timing
    _find_ops(context, attempt(OP_COSTS, OpCosts, timing), attempt)
    stages = {Stage.SETTINGS, Stage.TIME} if timing.judged else {Stage.SETTINGS}
    _run_checks(stages, context, attempt)
    _run_passes(attribution.AFTER_TIME, context, attempt)
    explained = any(candidate.explains_whole_step for candidate in context.candidates)
    if timing.judged and context.run.on_gpu and not explained:
        _run_checks({Stage.REMAINDER}, context, attempt)
        _run_passes(attribution.AFTER_REMAINDER, context, attempt)


def _find_ops(context: Context, costs: OpCosts | None, attempt: Attempt) -> None:
    """Run the checks about ops. Work on the CPU is still found if its cost cannot be had."""

    def cost_of(work: HostWork) -> float | None:
        return attempt(OP_COSTS, costs.of, work) if costs else None

    context.op_groups = attempt(OP_GROUPS, op_groups, context.run, cost_of) or ()
    _run_checks({Stage.OPS}, context, attempt)


def _add_late_faults(context: Context, attempt: Attempt) -> None:
    """Judge the time since steps became slower by itself, so that a new fault is not diluted."""
    run = context.run
    before_s = run.latest.step_s_before
    if not before_s or not run.has_slowed:
        return
    latest = Context(run, run.latest.totals)
    _judge_stretch(latest, attempt)
    warned = {candidate.code for candidate in context.candidates if candidate.is_warning}
    since = f" Steps took {duration(before_s)} before."
    late = [
        candidate.revised(message=candidate.finding.message + since, began_late=True)
        for candidate in latest.candidates
        if rule_for(candidate.code).can_begin_late and candidate.code not in warned
        # Steps are what slowed, so a validation that fell in the stretch is not why.
        if candidate.cause != "validation"
        if candidate.is_warning and candidate.cost >= LIMITS.certain_cost
    ]
    replaced = {(c.code, c.cause, c.finding.file) for c in late}
    kept = [c for c in context.candidates if (c.code, c.cause, c.finding.file) not in replaced]
    context.candidates = late + kept


def _run_checks(stages: set[Stage], context: Context, attempt: Attempt) -> None:
    for rule in rules().values():
        for check in rule.checks:
            if check.stage in stages:
                found = attempt(rule.part_of(check), _candidates_of, check, context)
                context.candidates += found or []


def _candidates_of(check: Check, context: Context) -> list[Candidate]:
    return [one if isinstance(one, Candidate) else Candidate(one) for one in check.find(context)]


def _run_passes(passes: Iterable[Pass], context: Context, attempt: Attempt) -> None:
    """Apply each pass in turn. If one fails, the candidates stand as they were before it."""
    for one in passes:
        revised = attempt(one, one.apply, context)
        if revised is not None:
            context.candidates = revised
