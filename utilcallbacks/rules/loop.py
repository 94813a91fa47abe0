"""`loop-overhead`: time that goes to the loop around the steps."""

from collections import defaultdict

from ..records.base import Site
from ..records.findings import Finding, at
from ..records.thresholds import LIMITS
from ..records.timing import PhaseTime
from ..records.units import duration
from .budget import Budget, severity

_ADVICE = {
    "checkpoint": "Save less often (every few epochs, or by time), save only the weights, or "
    "write to a local disk.",
    "logging": "Log less often, and log fewer and smaller things in each step.",
    "callback": "Run it less often, or move its work to a background thread or process.",
}
_LEAST_AUTOMATIC_COLLECTIONS = 4  # imports and set-up leave garbage for the first few


def loop_findings(budget: Budget) -> list[Finding]:
    """A finding for the checkpoints together, and one for each logger or callback."""
    groups: dict[tuple[str, str], list[PhaseTime]] = defaultdict(list)
    for phase in budget.phases:
        if phase.kind in _ADVICE:
            owner = "" if phase.kind == "checkpoint" else phase.name.partition(".")[0]
            groups[phase.kind, owner].append(phase)
    found = [_hook(budget, kind, phases) for (kind, _), phases in groups.items()]
    found += [_collections(budget, p) for p in budget.phases if p.kind == "garbage-collection"]
    found += [_empty_cache(budget), _validation(budget)]
    return [finding for finding in found if finding]


def _overhead(
    cause: str, cost: float, message: str, advice: str, site: Site | None, op: str | None = None
) -> Finding | None:
    level = severity(cost)
    return level and Finding(
        code="loop-overhead", cause=cause, severity=level, message=message, advice=advice,
        op=op, cost=cost, **at(site),
    )  # fmt: skip


def _hook(budget: Budget, kind: str, phases: list[PhaseTime]) -> Finding | None:
    waited = budget.wait_s(phases)
    emptying = [
        s for s in budget.sampled if (s.stack.phase, s.stack.activity) == (kind, "empty-cache")
    ]
    if sum(sample.idle_s for sample in emptying) > waited / 2:
        return None  # `empty-cache` names the very line
    worst = max(phases, key=lambda phase: phase.wait_s)
    name = next((p.name for p in phases if p.wait_s or p.site), worst.name)
    name = name if kind == "checkpoint" else worst.name
    each = duration(worst.wait_s / max(worst.waits, 1))
    stops = "the GPU" if budget.run.on_gpu else "training"
    what = f"Saving a checkpoint ({name})" if kind == "checkpoint" else name
    message = f"{what} stops {stops} for {each} each time, {worst.waits} times so far."
    return _overhead(kind, budget.share(waited), message, _ADVICE[kind], worst.site, name)


def _collections(budget: Budget, phase: PhaseTime) -> Finding | None:
    if not phase.name and phase.waits < _LEAST_AUTOMATIC_COLLECTIONS:
        return None
    each = duration(phase.seconds / max(phase.waits, 1))
    message = f"gc.collect() takes {each} each time, {phase.waits} times so far."
    advice = "Drop the call, or make it once an epoch: tensors are freed without it."
    if not phase.name:
        message = f"Python has made {phase.waits} full garbage collections, of {each} each."
        advice = "Call gc.freeze() once the model and data are set up, so that it skips them."
    cost = budget.share(budget.wait_s([phase]))
    return _overhead("garbage-collection", cost, message, advice, phase.site, phase.name or None)


def _empty_cache(budget: Budget) -> Finding | None:
    samples = [sample for sample in budget.sampled if sample.stack.activity == "empty-cache"]
    if not samples:
        return None
    hot = max(samples, key=lambda sample: sample.idle_s + sample.hidden_s).stack
    return _overhead(
        "empty-cache",
        budget.share(budget.blocked_s(samples, sum(sample.idle_s for sample in samples))),
        "empty_cache() waits for the GPU, then hands back memory that the next step asks for again.",
        "Drop the call: it gives this process no more memory.",
        hot.sites[0] if hot.sites else None,
        "empty_cache",
    )


def _validation(budget: Budget) -> Finding | None:
    steady = budget.steady
    # What the GPU waits for in there is some other finding's.
    waits = sum(phase.wait_s for phase in budget.phases if phase.mode == "validation")
    if budget.share(steady.validation_s - waits) < LIMITS.validation_share:
        return None
    each = duration(steady.validation_s / max(steady.validations, 1))
    keras = budget.run.start.adapter == "keras"
    how = (
        "validation_freq, validation_steps"
        if keras
        else "check_val_every_n_epoch, limit_val_batches"
    )
    how = "" if budget.run.start.adapter == "loop" else f" ({how})"
    return _overhead(
        "validation",
        budget.share(steady.validation_s),
        f"Validation takes most of the run: {each} each time.",
        f"Validate less often or on a part of the data{how}, and with larger batches.",
        None,
    )
