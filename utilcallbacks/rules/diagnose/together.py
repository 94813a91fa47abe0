"""Passes that ask the cost model what fixes give together.

Fixes that only help together become one finding. Of fixes that give back the same time, one warns.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from ...analysis.idle_time import IdleTimeModel, severity
from ...analysis.input_supply import works_in_background
from ...analysis.input_waits import fetches
from ...analysis.samples import hottest
from ...records.base import Site
from ...records.findings import Finding
from ...records.thresholds import LIMITS
from ...records.units import listed
from .. import host_code
from ..core.context import Candidate, Context, total_cost
from ..core.registry import rule_for

# Dropping a wait is the smaller change, so it is preferred if it gives this share of another fix.
MIN_SYNC_SHARE = 0.75
# A sync is part of a joint fix if that would give this much less without it.
MIN_JOINT_SHARE = 0.02
MAX_ADVICES = 3

_FIX_INPUT_TOO = "Fix the input too, or the time saved goes to waiting for it."


def join_syncs(context: Context) -> list[Candidate]:
    """Without one sync of a row, the host only waits at the next. So all are one finding."""
    waits = [c for c in context.candidates if c.only_waits and context.places(c)]
    if len(waits) < 2 or context.cost_of(waits) < total_cost(waits) + LIMITS.mention_cost:
        return context.candidates
    whole = context.cost_of(waits)
    needed = list(waits)
    for wait in sorted(waits, key=lambda c: (not c.by_design, c.cost)):
        others = [other for other in needed if other is not wait]
        if context.cost_of(others) > whole - MIN_JOINT_SHARE:
            needed = others
    if len(needed) < 2:
        return context.candidates
    return [_joint_wait(context, needed), *(c for c in context.candidates if c not in needed)]


def _joint_wait(context: Context, waits: Sequence[Candidate]) -> Candidate:
    """The finding is at the first of the user's lines, so that it stays put as a run goes on."""
    syncs = context.timing.syncs

    def position(wait: Candidate) -> int:
        places = context.places(wait)
        return next((at for at, point in enumerate(syncs) if point in places), len(syncs))

    first, *rest = ordered = sorted(waits, key=lambda wait: (wait.by_design, position(wait)))
    cost = context.cost_of(waits)
    names = listed(list(dict.fromkeys(_name(wait) for wait in rest)))
    every = "both" if len(waits) == 2 else f"all {len(waits)}"
    by_design = all(wait.by_design for wait in waits)
    joint = first.revised(
        severity=severity(cost / 2 if by_design else cost) or "info",  # as for each alone
        cost=cost,
        message=f"{first.finding.message} It also waits for {names}, and would only wait longer "
        "there if this alone were fixed.",
        advice=f"Remove {every} waits. {_advice_for_each(ordered)}",
    )
    return dataclasses.replace(
        joint,
        works=[work for wait in waits for work in wait.works],
        samples=[sample for wait in waits for sample in wait.samples],
        syncs=[point for wait in waits for point in wait.syncs],
        by_design=by_design,
        is_quiet=False,
        explains_step=True,
    )


def _advice_for_each(waits: Sequence[Candidate]) -> str:
    names: dict[str, list[str]] = defaultdict(list)
    for wait in waits:
        names[wait.finding.advice or ""].append(_name(wait))
    if len(names) == 1:
        return next(iter(names))
    fixes = (f"For {listed(places)}: {advice}" for advice, places in names.items() if advice)
    return " ".join(islice(fixes, MAX_ADVICES))


def drop_quiet_syncs(context: Context) -> list[Candidate]:
    """A sync that costs nothing, alone or with others, is not worth a line."""
    return [candidate for candidate in context.candidates if not candidate.is_quiet]


def keep_best_alternative(context: Context) -> list[Candidate]:
    """A sync and the work that it exposes are two ways to the same time, so the better one warns.

    The other is info, unless it has enough to give on top of that. Host code is named in the
    sync's message instead.
    """
    kept = list(context.candidates)
    chosen: list[Candidate] = []
    timed = [c for c in context.candidates if c.is_warning and c.cost and context.places(c)]
    has_slow_phase = any(c.phases for c in timed)
    timed.sort(key=lambda c: -_preference(c, has_slow_phase))
    for candidate in timed:
        more = context.cost_of([*chosen, candidate]) - context.cost_of(chosen)
        has_wait = any(c.only_waits for c in (*chosen, candidate))
        shares_time = has_wait and more < context.cost_of([candidate]) - LIMITS.mention_cost
        min_cost = LIMITS.certain_cost if candidate.by_design else LIMITS.warn_cost
        if not (shares_time and more < min_cost and rule_for(candidate.code).only_for_cost):
            chosen.append(candidate)
            continue
        demoted = candidate.revised(severity="info")
        kept[kept.index(candidate)] = demoted
        sync = next((c for c in chosen if c.only_waits), None)
        if sync and not candidate.only_waits:
            exposing = _exposing(context.timing, sync, candidate)
            kept[kept.index(sync)] = exposing
            chosen[chosen.index(sync)] = exposing
            if candidate.is_host_code_in_step:
                kept.remove(demoted)
    return kept


def _preference(candidate: Candidate, has_slow_phase: bool) -> float:
    if candidate.by_design and has_slow_phase:  # it must clearly beat the loader or the callback
        return candidate.cost - LIMITS.warn_cost
    return candidate.cost / (MIN_SYNC_SHARE if candidate.only_waits else 1)


def _exposing(timing: IdleTimeModel, sync: Candidate, work: Candidate) -> Candidate:
    """The sync, as the owner of the idle time in that work."""
    sync = dataclasses.replace(sync, exposes=[*sync.exposes, *work.phases, *work.samples])
    if not work.is_host_code_in_step:
        return sync
    idle = host_code.idle_each_time(timing, work.samples)
    site = hottest(work.samples).stack.sites[0]
    return sync.revised(
        message=f"{sync.finding.message} The GPU then idles for {idle} in host code at {site}."
    )


def join_with_lagging_loader(context: Context) -> list[Candidate]:
    """A loader that works in the background and cannot keep up sets the pace of the steps.

    Time that is saved in each step only goes to waiting for it. So a larger fault there joins the
    loader's finding, and a smaller one is info until the loader is fixed.
    """
    timing = context.timing
    loaders = (c for c in context.candidates if any(p.kind == "input" for p in c.phases))
    loader = next((c for c in loaders if c.is_warning), None)
    if not loader or not _background_loader_lags(timing):
        return context.candidates
    joint = loader
    kept = []
    for other in context.candidates:
        in_each_step = other.explains_step or any(map(timing.in_each_step, other.phases))
        if not (other.is_warning and rule_for(other.code).limited_by_input):
            kept.append(other)
        elif not in_each_step:  # the workers fill their queue during a rare pause
            kept.append(other.revised(advice=f"{other.finding.advice} {_FIX_INPUT_TOO}"))
        elif other.cost > loader.cost:
            joint = _with_loader(timing, joint, other)
        else:
            message = f"{other.finding.message} {_FIX_INPUT_TOO}"
            kept.append(other.revised(severity="info", cost=None, message=message))
    return [joint if candidate is loader else candidate for candidate in kept]


def _with_loader(timing: IdleTimeModel, loader: Candidate, other: Candidate) -> Candidate:
    place = _place(other.finding)
    joint = loader.revised(
        cost=round(min(loader.cost + other.cost, timing.share(timing.idle_s)), 4),
        message=f"{loader.finding.message} {place} holds the GPU up too, but fixing that alone "
        f"would only lengthen this wait: {other.finding.message}",
        advice=f"Fix both. {loader.finding.advice} For {place}: {other.finding.advice}",
    )
    return dataclasses.replace(
        joint, phases=[*loader.phases, *other.phases], samples=[*loader.samples, *other.samples]
    )


def _background_loader_lags(timing: IdleTimeModel) -> bool:
    """Whether batches are made in the background, and most steps still wait for theirs."""
    pipeline = timing.run.pipelines.get("train")
    if not pipeline or not works_in_background(timing, pipeline):
        return False
    phases = fetches(timing, "train")
    return any(phase.waits * (pipeline.workers or 1) > timing.steps / 2 for phase in phases)


def _name(wait: Candidate) -> str:
    return wait.name or _place(wait.finding)


def _place(finding: Finding) -> str:
    if finding.file and finding.line:
        return str(Site(finding.file, finding.line))
    return finding.op or finding.code
