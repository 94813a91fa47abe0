"""What keeps the GPU waiting between the epochs of a hand-written loop, where no hook tells."""

from collections import defaultdict

from ..analysis.idle_time import IdleTimeModel, Sampled, severity
from ..records.base import Site
from ..records.findings import Finding, at
from ..records.thresholds import LIMITS
from ..records.units import duration

# With this share of the pause inside torch, the user's own lines there may be launching ops too.
_TORCH_AT_WORK = 0.1
# By activity: the code, the cause, what the GPU waits for, and the fix.
_KINDS = {
    "code": (
        "host-code",
        None,
        "{whose} code",
        "Run it less often or in the background, or compute it on the device. If it is "
        "validation, pass its loader through monitor.validation() to see its cause.",
    ),
    "saving": (
        "loop-overhead",
        "checkpoint",
        "saving a checkpoint",
        "Save less often, save only the weights, or write to a local disk.",
    ),
    "logging": (
        "loop-overhead",
        "logging",
        "logging with {whose}",
        "Log less often, and log fewer and smaller things.",
    ),
}


def between_findings(budget: IdleTimeModel) -> list[Finding]:
    """One finding for each function that does so in epoch upon epoch."""
    pauses = [phase for phase in budget.phases if (phase.kind, phase.mode) == ("loop", "train")]
    if budget.run.start.adapter != "loop" or not pauses:
        return []
    samples = [s for s in budget.sampled if (s.stack.phase, s.stack.mode) == ("loop", "train")]
    in_torch = sum(sample.seconds for sample in samples if sample.stack.activity not in _KINDS)
    mixed = in_torch > _TORCH_AT_WORK * pauses[0].seconds
    lines: dict[tuple[str, Site], list[Sampled]] = defaultdict(list)
    for sample in samples:
        stack = sample.stack
        if stack.activity in _KINDS and stack.sites and not any(s.ignored for s in stack.sites):
            lines[stack.activity, stack.sites[0]].append(sample)
    groups: dict[tuple[str, str, str], list[Sampled]] = defaultdict(list)
    for (activity, site), found in lines.items():
        # What happens once, such as a last evaluation or a plot, is no cost of training.
        if any(sample.stack.visits > 1 for sample in found):
            clear = not mixed or budget.share(_idle_s(found)) >= LIMITS.warn_cost
            own = [sample for sample in found if clear or sample.stack.library]
            groups[activity, site.file, site.function] += own
    most_s = budget.wait_s(pauses)
    findings = (_finding(budget, found, most_s) for found in groups.values() if found)
    return [finding for finding in findings if finding]


def _idle_s(samples: list[Sampled]) -> float:
    return sum(sample.idle_s for sample in samples)


def _finding(budget: IdleTimeModel, samples: list[Sampled], most_s: float) -> Finding | None:
    seconds = min(_idle_s(samples), most_s)
    level = severity(budget.share(seconds))
    if level is None:
        return None
    hot = max(samples, key=lambda sample: sample.idle_s).stack
    code, cause, what, advice = _KINDS[hot.activity]
    what = what.format(whose=hot.library if hot.library not in (None, "python") else "host")
    each = duration(seconds / (budget.steady.epoch_starts + 1))
    return Finding(
        code=code,
        cause=cause,
        severity=level,
        message=f"The GPU waits {each} an epoch for {what} in {hot.sites[0].function}, outside "
        "the training steps.",
        advice=advice,
        cost=budget.share(seconds),
        **at(hot.sites[0]),
    )
