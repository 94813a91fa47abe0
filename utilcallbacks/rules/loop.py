"""`loop-overhead`: time that goes to the loop around the steps."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..analysis.idle_time import IdleTimeModel, Sampled, is_silenced, severity
from ..records.base import Site
from ..records.findings import Finding, at
from ..records.thresholds import LIMITS
from ..records.timing import PhaseTime
from ..records.units import duration
from .attempt import Attempt
from .host_code import hottest, recurs

_ADVICE = {
    "checkpoint": "Save less often (every few epochs, or by time), save only the weights, or "
    "write to a local disk.",
    "logging": "Log less often, and log fewer and smaller things in each step.",
    "callback": "Run it less often, or move its work to a background thread or process.",
}
_CHORES = {"saving": "checkpoint", "logging": "logging"}  # the cause of each such activity
_MIN_AUTOMATIC_COLLECTIONS = 4  # imports and set-up leave garbage for the first few


class Overhead(NamedTuple):
    """A finding, and the samples of its code. A copy or a sync on their lines is its symptom."""

    finding: Finding
    samples: Sequence[Sampled] = ()
    in_each_step: bool = False


def hook_findings(budget: IdleTimeModel) -> list[Overhead]:
    """A finding for the checkpoints together, and one for each logger or callback."""
    groups: dict[tuple[str, str], list[PhaseTime]] = defaultdict(list)
    for phase in budget.phases:
        if phase.kind in _ADVICE:
            owner = "" if phase.kind == "checkpoint" else phase.name.partition(".")[0]
            groups[phase.kind, owner].append(phase)
    hooks = [_hook(budget, kind, phases) for (kind, _), phases in groups.items()]
    found = [one for one in (*hooks, *(_in_step(budget, chore) for chore in _CHORES)) if one]
    if len(saves := [one for one in found if one.finding.cause == "checkpoint"]) > 1:
        cost = min(sum(one.finding.cost or 0 for one in saves), 1)
        most = max((one.finding for one in saves), key=lambda finding: finding.cost or 0)
        most = replace(most, cost=round(cost, 4), severity=severity(cost) or "info")
        found = [one for one in found if one.finding.cause != "checkpoint"]
        samples = [sample for one in saves for sample in one.samples]
        found.append(Overhead(most, samples, any(one.in_each_step for one in saves)))
    return found


def overheads(budget: IdleTimeModel, attempt: Attempt) -> list[Overhead]:
    """The hooks' findings, and on a GPU the others too."""
    hooks: list[Overhead] = attempt("the rule about hooks", hook_findings, budget) or []
    if not budget.run.on_gpu:
        return hooks
    found = [
        attempt("the rule about garbage collection", _collections, budget, phase)
        for phase in budget.phases
        if phase.kind == "garbage-collection"
    ]
    found += [
        attempt("the rule about empty_cache", _empty_cache, budget),
        attempt("the rule about validation", _validation, budget),
        attempt("the rule about async dispatch", _no_async_dispatch, budget),
    ]
    return [*hooks, *filter(None, found)]


def _overhead(
    cause: str,
    cost: float,
    message: str,
    advice: str,
    site: Site | None = None,
    op: str | None = None,
    samples: Sequence[Sampled] = (),
    in_each_step: bool = False,
) -> Overhead | None:
    if not (level := severity(cost)) or is_silenced(site, "loop-overhead"):
        return None
    finding = Finding(
        code="loop-overhead",
        cause=cause,
        severity=level,
        message=message,
        advice=advice,
        op=op,
        cost=cost,
        **at(site),
    )
    return Overhead(finding, samples, in_each_step)


def _hook(budget: IdleTimeModel, kind: str, phases: list[PhaseTime]) -> Overhead | None:
    waited = budget.wait_s(phases)
    names = {phase.name for phase in phases}
    if not severity(budget.share(waited)):
        return None
    samples = [s for s in budget.sampled if s.stack.phase == kind and s.stack.owner in names]
    idle: dict[str, float] = defaultdict(float)
    for sample in samples:
        idle[sample.stack.activity] += sample.idle_s
    doing = max(idle, key=lambda activity: idle[activity], default="")
    if doing == "empty-cache":
        return None  # that finding names the very line
    cause = _CHORES.get(doing, kind) if kind == "callback" else kind
    worst = max(phases, key=lambda phase: phase.wait_s)
    if budget.in_each_step(worst):
        waited = max(waited, budget.blocked_s((s for s in samples if s.waits), waited))
    name = worst.name
    if kind == "checkpoint":  # the callback says more than the function that it calls
        hooks = (p for p in phases if p.site or "Checkpoint" in p.name)
        name = max(hooks, key=lambda phase: phase.wait_s, default=worst).name.partition(".on_")[0]
    own = [sample for sample in samples if sample.stack.sites and sample.idle_s]
    site = hottest(own).stack.sites[0] if own else worst.site
    each = duration(worst.wait_s / max(worst.waits, 1))
    stops = "the GPU" if budget.run.on_gpu else "training"
    what = f"Saving a checkpoint ({name})" if cause == "checkpoint" else name
    message = f"{what} stops {stops} for {each} each time, {worst.waits} times so far."
    cost = budget.share(waited)
    often = budget.in_each_step(worst)
    return _overhead(cause, cost, message, _ADVICE[cause], site, name, samples, often)


def _in_step(budget: IdleTimeModel, chore: str) -> Overhead | None:
    """Saving or logging that the step itself calls, which no clock sets apart."""
    samples = [s for s in budget.sampled if (s.stack.phase, s.stack.activity) == ("step", chore)]
    own = [sample for sample in samples if sample.stack.sites]
    if not recurs(own):
        return None
    idle = sum(s.idle_s for s in samples)
    cause = _CHORES[chore]
    hot = hottest(own).stack
    # Saving waits for the GPU. A logger that is handed plain numbers may hide behind it.
    seconds = budget.blocked_s(samples if chore == "saving" else (), idle)
    what = "Saving a checkpoint" if chore == "saving" else f"Logging with {hot.library}"
    message = f"{what} inside the step stops the GPU for {duration(idle / budget.steps)} a step."
    cost = budget.share(seconds)
    return _overhead(cause, cost, message, _ADVICE[cause], hot.sites[0], None, samples, True)


def _collections(budget: IdleTimeModel, phase: PhaseTime) -> Overhead | None:
    if not phase.name and phase.waits < _MIN_AUTOMATIC_COLLECTIONS:
        return None
    each = duration(phase.seconds / max(phase.waits, 1))
    message = f"gc.collect() takes {each} each time, {phase.waits} times so far."
    advice = "Drop the call, or make it far less often: tensors are freed without it."
    if not phase.name:
        message = f"Python has made {phase.waits} full garbage collections, of {each} each."
        advice = "Call gc.freeze() once the model and data are set up, so that it skips them."
    cost = budget.share(budget.wait_s([phase]))
    op = phase.name or None
    often = budget.in_each_step(phase)
    return _overhead("garbage-collection", cost, message, advice, phase.site, op, (), often)


def _empty_cache(budget: IdleTimeModel) -> Overhead | None:
    samples = [sample for sample in budget.sampled if sample.stack.activity == "empty-cache"]
    if not recurs(samples):
        return None
    hot = max(samples, key=lambda sample: sample.seconds).stack
    return _overhead(
        "empty-cache",
        budget.share(budget.blocked_s(samples, sum(sample.idle_s for sample in samples))),
        "empty_cache() waits for the GPU, then frees memory that the next step asks for again.",
        "Drop the call: it gives this process no more memory.",
        hot.sites[0] if hot.sites else None,
        "empty_cache",
        samples,
    )


def _no_async_dispatch(budget: IdleTimeModel) -> Overhead | None:
    """Keras calls batch-end hooks on the training thread only if one of them needs it to."""
    hooks = [p for p in budget.phases if p.name.endswith(("on_batch_end", "on_train_batch_end"))]
    hook = next((phase for phase in hooks if phase.site), None)
    reads = [p for p in budget.phases if p.kind == "loop" and budget.in_each_step(p)]
    # On torch, Keras waits for the device in each step anyway.
    if budget.run.start.engine == "torch" or budget.idle_share is None or not (hook and reads):
        return None
    others = sum(p.wait_s for p in budget.phases if p.kind != "loop")
    return _overhead(
        "callback",
        budget.share(min(reads[0].seconds, budget.idle_s - others)),
        f"{hook.name} makes Keras wait for each step's results before it starts the next.",
        "Set async_safe = True on the callback if it may run on another thread, or use "
        "on_train_batch_begin or on_epoch_end.",
        hook.site,
        hook.name,
    )


def _validation(budget: IdleTimeModel) -> Overhead | None:
    steady = budget.steady
    # What the GPU waits for in there is some other finding's.
    waits = sum(phase.wait_s for phase in budget.phases if phase.mode == "validation")
    waits += sum(
        s.idle_s
        for s in budget.sampled
        if (s.stack.phase, s.stack.mode, s.stack.activity) == ("step", "validation", "code")
    )
    own_s = steady.validation_s - waits
    training_s = budget.steps * (steady.step_s or math.inf)
    if own_s < LIMITS.validation_share * (own_s + training_s):
        return None
    each = duration(steady.validation_s / max(steady.validations, 1))
    how = {
        "keras": " (validation_freq, validation_steps)",
        "lightning": " (check_val_every_n_epoch, limit_val_batches)",
    }.get(budget.run.start.adapter, "")
    return _overhead(
        "validation",
        budget.share(steady.validation_s),
        f"Validation takes longer than training: {each} each time.",
        f"Validate less often or on a part of the data{how}, and with larger batches.",
    )
