"""`host-code` between the epochs of a hand-written loop, where no hook says what runs."""

from collections import defaultdict

from ..records.base import Site
from ..records.findings import Finding, at
from ..records.thresholds import LIMITS
from ..records.units import duration
from .budget import Budget, Sampled, severity

# With this share of the pause inside torch, the user's own lines there may be launching ops too.
_TORCH_AT_WORK = 0.1


def between_findings(budget: Budget) -> list[Finding]:
    """One finding for each function that keeps the GPU waiting after epoch upon epoch."""
    pauses = [phase for phase in budget.phases if phase.kind == "loop" and phase.mode == "train"]
    if budget.run.start.adapter != "loop" or not pauses:
        return []
    samples = [sample for sample in budget.sampled if sample.stack.phase == "loop"]
    in_torch = sum(s.idle_s + s.hidden_s for s in samples if s.stack.activity != "code")
    mixed = in_torch > _TORCH_AT_WORK * pauses[0].seconds
    lines: dict[Site, list[Sampled]] = defaultdict(list)
    for sample in samples:
        stack = sample.stack
        if stack.activity == "code" and stack.sites and not any(s.ignored for s in stack.sites):
            lines[stack.sites[0]].append(sample)
    functions: dict[tuple[str, str], list[Sampled]] = defaultdict(list)
    for site, found in lines.items():
        in_library = [sample for sample in found if sample.stack.library]
        clear = not mixed or budget.share(_idle_s(found)) >= LIMITS.warn_cost
        functions[site.file, site.function] += found if clear else in_library
    # What happens once, such as a last evaluation or a plot, is no cost of training.
    recurring_s = budget.wait_s(pauses)
    findings = (_finding(budget, found, recurring_s) for found in functions.values() if found)
    return [finding for finding in findings if finding]


def _idle_s(samples: list[Sampled]) -> float:
    return sum(sample.idle_s for sample in samples)


def _finding(budget: Budget, samples: list[Sampled], recurring_s: float) -> Finding | None:
    seconds = min(_idle_s(samples), recurring_s)
    level = severity(budget.share(seconds))
    if level is None:
        return None
    hot = max(samples, key=lambda sample: sample.idle_s).stack
    whose = f"{hot.library} code" if hot.library and hot.library != "python" else "host code"
    each = duration(seconds / (budget.steady.epoch_starts + 1))
    return Finding(
        code="host-code",
        severity=level,
        message=f"The GPU waits {each} an epoch for {whose} in {hot.sites[0].function}, outside "
        "the training steps.",
        advice="Run it less often or in the background, or compute it on the device. If it is "
        "validation, pass its loader through monitor.validation() to see its cause.",
        cost=budget.share(seconds),
        **at(hot.sites[0]),
    )
