"""Weighs causes against their symptoms, so that one fix has one finding.

Each pass is a function from the context to the candidates that should stand after it. It may drop
a symptom, merge two candidates, or change a cost. The lists at the end give their order.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from ...analysis.idle_time import IdleTimeModel, Sampled, severity
from ...analysis.op_costs import samples_of
from ...analysis.samples import hottest, is_on_the_way_to
from ...records.findings import Finding
from .. import host_code
from ..core.context import Candidate, Context, total_cost
from ..core.policy import discounted
from ..core.registry import rule_for
from ..slow_path import DEBUG_MODES

# Removing a sync hides host work when the wait in it is at least this share of that work.
MIN_SYNC_SHARE = 0.75
# A loop's body is taken to be these lines, counted from the line that takes the batch apart.
LOOP_BODY_LINES = range(-2, 11)


class Pass(NamedTuple):
    """One step of attribution, which is turned off by itself if it raises."""

    apply: Callable[[Context], list[Candidate]]
    part: str = "the weighing of causes against their symptoms"

    def __str__(self) -> str:
        return self.part


def merge_download_into_host_code(context: Context) -> list[Candidate]:
    """Host code and the downloads that feed it are one finding, with the cost of both."""
    timing = context.timing
    kept = list(context.candidates)
    for code in filter(_is_host_code_in_step, context.candidates):
        downloads = [c for c in kept if c.cause == "download" and _feeds(timing, c, code)]
        if not downloads:
            continue
        waits = {sample for download in downloads for sample in _waits_in(timing, download)}
        seconds = timing.blocked_s(waits, host_code.exposed_s(timing, code.samples))
        finding = host_code.finding_for(timing, code.samples, seconds, on_copied_data=True)
        if finding.severity == "info":  # the download is the warning, then
            kept.remove(code)
            continue
        works = [work for download in downloads for work in download.works]
        kept[kept.index(code)] = dataclasses.replace(code, finding=finding, works=works)
        kept = [candidate for candidate in kept if candidate not in downloads]
    return kept


def fold_host_code_into_sync(context: Context) -> list[Candidate]:
    """Host code that would hide behind queued work, but for a sync, is a symptom of that sync."""
    kept = list(context.candidates)
    for code in filter(_is_host_code_in_step, context.candidates):
        syncs = [c for c in kept if c.code == "host-sync" and c.is_warning]
        # Code that works on downloaded data has to wait for it, with or without another sync.
        if code.works or not syncs or total_cost(syncs) < MIN_SYNC_SHARE * code.cost:
            continue
        sync = max(syncs, key=lambda candidate: candidate.cost)
        idle = host_code.idle_each_time(context.timing, code.samples)
        site = hottest(code.samples).stack.sites[0]
        message = f"{sync.finding.message} The GPU then idles for {idle} in host code at {site}."
        kept[kept.index(sync)] = sync.revised(message=message)
        kept.remove(code)
    return kept


def hide_symptoms_of_debug_mode(context: Context) -> list[Candidate]:
    """A debugging mode makes the host run Python and wait all through the step."""
    if not any(candidate.cause in DEBUG_MODES for candidate in context.found("slow-path")):
        return context.candidates
    return [c for c in context.candidates if not _is_host_time_in_step(c)]


def hide_symptoms_of_loop_overhead(context: Context) -> list[Candidate]:
    """A slow hook, or a call that saves, also copies and waits on its own lines."""
    overheads = context.found("loop-overhead")
    emptying = total_cost(c for c in overheads if c.cause == "empty-cache")

    def is_symptom(candidate: Candidate) -> bool:
        if _is_host_code_in_step(candidate):  # `empty_cache` exposes it, as any sync does
            return emptying >= MIN_SYNC_SHARE * candidate.cost
        if candidate.code != "host-sync" and candidate.cause != "download":
            return False
        return any(
            (site.file, site.line) == (candidate.finding.file, candidate.finding.line)
            for overhead in overheads
            if overhead.is_warning or not candidate.is_warning
            for sample in overhead.samples
            for site in sample.stack.sites[:1]
        )

    return [candidate for candidate in context.candidates if not is_symptom(candidate)]


def discount_exposing_sync(context: Context) -> list[Candidate]:
    """A sync that only exposes a larger cause keeps the cost that fixing that cause would leave."""
    timing = context.timing
    exposed = [candidate for candidate in context.candidates if candidate.exposed_by_sync]
    left = timing.share(timing.cycle_idle_s) - total_cost(exposed)

    def revise(sync: Candidate) -> Candidate:
        if not any(sync.cost < MIN_SYNC_SHARE * cause.cost for cause in exposed):
            return sync
        cost = round(max(min(sync.cost, left), 0), 4)
        return sync.revised(cost=cost, severity=severity(cost) or "info")

    return [revise(c) if c.code == "host-sync" else c for c in context.candidates]


def demote_input_behind_sync(context: Context) -> list[Candidate]:
    """A loader that would fit in the time blocked in a sync is only a symptom of that sync."""
    timing = context.timing
    syncs = total_cost(sync for sync in context.found("host-sync") if sync.is_warning)
    blocked = timing.share(sum(sample.hidden_s for sample in timing.sampled if sample.waits))
    max_cost = min(syncs, MIN_SYNC_SHARE * blocked)
    return [
        c.revised(severity="info") if _is_slow_loader(c) and c.cost <= max_cost else c
        for c in context.candidates
    ]


def hide_symptoms_of_per_sample_loop(context: Context) -> list[Candidate]:
    """Python's own time in a loop over samples, and a read for each sample, come with that loop."""
    loops = [c.finding for c in context.found("slow-path") if c.cause == "per-sample-loop"]
    return [
        c
        for c in context.candidates
        if not (_is_host_time_in_step(c) and any(_is_in_loop(c.finding, loop) for loop in loops))
    ]


def merge_inferred_cost(context: Context) -> list[Candidate]:
    """A timed wait for input, and the idle time that the same pipeline causes, are one finding."""
    timed = [c for c in context.found("input-bound") if not c.inferred]
    inferred = next((c for c in context.found("input-bound") if c.inferred), None)
    if not (inferred and context.timing.steady.input_seen and any(c.is_warning for c in timed)):
        return context.candidates
    return [
        c.revised(cost=round(min(c.cost + inferred.cost, 1), 4))
        if c in timed and c.cause == inferred.cause
        else c
        for c in context.candidates
        if c is not inferred
    ]


def hide_short_input_waits(context: Context) -> list[Candidate]:
    """An inferred cost already holds the waits for input that are too short to be a warning."""
    timed = [c for c in context.found("input-bound") if not c.inferred]
    if not any(c.inferred for c in context.candidates) or any(c.is_warning for c in timed):
        return context.candidates
    return [candidate for candidate in context.candidates if candidate not in timed]


def advise_fixing_input_too(context: Context) -> list[Candidate]:
    """A loader that works in the background and cannot keep up sets the pace, whatever is fixed."""
    is_starved = any(_is_slow_loader(c) and c.is_warning for c in context.candidates)
    if not is_starved or not _background_loader_lags(context.timing):
        return context.candidates
    note = " Fix the input too, or the time saved goes to waiting for it."
    return [
        c.revised(advice=c.finding.advice + note)
        if c.finding.advice and rule_for(c.code).limited_by_input
        else c
        for c in context.candidates
    ]


def discount_time_in_collectives(context: Context) -> list[Candidate]:
    """Waiting for other ranks looks like other faults, so it is taken out of their costs."""
    run = context.run
    if run.waits is None or run.steady.seconds <= 0:
        return context.candidates
    shares = {kind: seconds / run.steady.seconds for kind, seconds in run.waits.held.items()}
    kept = []
    for candidate in context.candidates:
        waiting = rule_for(candidate.code).cost_in_collectives(candidate.finding, shares)
        if finding := discounted(candidate.finding, waiting):
            kept.append(dataclasses.replace(candidate, finding=finding))
    return kept


def _is_host_code_in_step(candidate: Candidate) -> bool:
    return candidate.code == "host-code" and candidate.explains_step


def _is_host_time_in_step(candidate: Candidate) -> bool:
    return candidate.code == "host-sync" or _is_host_code_in_step(candidate)


def _is_slow_loader(candidate: Candidate) -> bool:
    return candidate.code == "input-bound" and candidate.cause != "batch-transfer"


def _is_in_loop(finding: Finding, loop: Finding) -> bool:
    return finding.file == loop.file and (finding.line or 0) - (loop.line or 0) in LOOP_BODY_LINES


def _waits_in(timing: IdleTimeModel, download: Candidate) -> set[Sampled]:
    return {sample for work in download.works for sample in samples_of(timing, work)}


def _feeds(timing: IdleTimeModel, download: Candidate, code: Candidate) -> bool:
    """Whether the download is made on the way to that host code."""
    stacks = [sample.stack.sites for sample in _waits_in(timing, download)]
    stacks += [(work.site,) for work in download.works if work.site]
    return is_on_the_way_to(stacks, code.samples)


def _background_loader_lags(timing: IdleTimeModel) -> bool:
    """Whether batches are made in the background, and most steps still wait for theirs."""
    pipeline = timing.run.pipelines.get("train")
    if not pipeline:
        return False
    prefetch_is_added = timing.run.engine.prefetches_input and pipeline.kind != "tf.data"
    if not (pipeline.workers or pipeline.prefetch or prefetch_is_added):
        return False
    fetches = timing.phases_of("input", "train")
    return any(phase.waits * (pipeline.workers or 1) > timing.steps / 2 for phase in fetches)


# After the checks of `Stage.TIME`.
AFTER_TIME = (
    Pass(merge_download_into_host_code),
    Pass(fold_host_code_into_sync),
    Pass(hide_symptoms_of_debug_mode),
    Pass(hide_symptoms_of_loop_overhead),
    Pass(discount_exposing_sync),
    Pass(demote_input_behind_sync),
    Pass(hide_symptoms_of_per_sample_loop),
)
# After the checks of `Stage.REMAINDER`.
AFTER_REMAINDER = (Pass(merge_inferred_cost), Pass(hide_short_input_waits))
# On the findings of the whole steady run.
AFTER_STRETCH = (Pass(advise_fixing_input_too),)
# Once the faults that began late have been added to those.
LAST = (Pass(discount_time_in_collectives, "the rule about time in collectives"),)
