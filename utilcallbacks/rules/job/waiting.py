"""Time in collectives looks like other faults, and is taken out of their costs."""

from collections.abc import Iterable

from msgspec.structs import replace

from ...analysis.idle_time import severity
from ...analysis.run import Run
from ...analysis.totals import Totals
from ...records.findings import Finding
from ...records.job import Waits
from ...records.thresholds import LIMITS

# These are findings only for what they cost. The others stand at any cost.
BY_COST = (
    "host-sync",
    "host-code",
    "input-bound",
    "epoch-start-stall",
    "loop-overhead",
    "recompiling",
    "small-steps",
)


def held_share(steady: Totals, waits: Waits) -> float | None:
    """The share of the time for which collectives held this rank up; None if it is too short.

    The longest wait is left out, as it may be a one-off. So is waiting for a checkpoint, which
    one rank writes by design.
    """
    held = sum(seconds for kind, seconds in waits.held.items() if kind != "checkpoint")
    seconds = steady.seconds - waits.longest_s
    if seconds < LIMITS.least_steady_s or steady.steps < LIMITS.least_steady_steps:
        return None
    return round(min(max(held - waits.longest_s, 0) / seconds, 1), 4)


def without_waiting(run: Run, findings: Iterable[Finding]) -> list[Finding]:
    """One rank's findings, less what its collectives explain."""
    if run.waits is None or run.steady.seconds <= 0:
        return list(findings)
    shares = {kind: seconds / run.steady.seconds for kind, seconds in run.waits.held.items()}
    # A read of the GPU's result waits for whichever collective is still in the queue.
    anywhere = sum(shares.values())
    explained = {
        ("small-steps", None): shares.get("step", 0),
        ("host-sync", None): anywhere,
        ("epoch-start-stall", None): shares.get("epoch-start", 0),
        ("loop-overhead", "callback"): shares.get("callback", 0),
        ("loop-overhead", "logging"): shares.get("logging", 0),
    }
    kept = (
        cheaper(f, explained.get((f.code, None)) or explained.get((f.code, f.cause)) or 0)
        for f in findings
    )
    return [finding for finding in kept if finding]


def cheaper(finding: Finding, by: float) -> Finding | None:
    """The finding if it cost this much less; None if too little is left of it."""
    if not finding.cost or by <= 0:
        return finding
    cost = round(max(finding.cost - by, 0), 4)
    if finding.code not in BY_COST or finding.cost < LIMITS.mention_cost:
        return replace(finding, cost=cost)
    level = severity(cost)
    if level is None or (finding.code == "small-steps" and cost < LIMITS.small_steps_idle):
        return None
    return replace(finding, cost=cost, severity=level if finding.severity == "warning" else "info")
