"""When a finding is logged, and when it fails a fit."""

from collections.abc import Set

from ..analysis.run import Run
from ..records.findings import Finding
from ..records.thresholds import LIMITS

_BY_COST = (
    "host-sync",
    "host-code",
    "input-bound",
    "epoch-start-stall",
    "loop-overhead",
    "recompiling",
    "small-steps",
    "gpu-shared",
    "straggler",
    "communication-bound",
)
# Naming one of these in `fail_on` can only mean its info form too.
_FAILS_AS_INFO = ("gpu-not-used", "readings-limited", "memory-preallocated", "monitor-degraded")
_SMALL_STEPS_AFTER_S = 10.0


def is_settled(finding: Finding, run: Run, traces_ops: bool) -> bool:
    """Whether more evidence could no longer take it back, or merge it into another."""
    steady = run.steady
    seconds = steady.seconds + sum(c.seconds or 0 for c in steady.compiles.values())
    if finding.code == "cpu-tensor" and finding.file is None and traces_ops:
        # A traced step gives it its line, which may have a comment that ignores it.
        looked = run.traces or run.unseen or len(run.epochs)
        return bool(looked) or seconds >= LIMITS.certain_after_s
    if finding.code in ("gpus-unused", "stray-context"):  # the card may yet get some work
        return finding.severity == "warning" and seconds >= _SMALL_STEPS_AFTER_S
    if finding.cause == "download":  # it may turn out to feed host code
        return seconds >= LIMITS.certain_after_s
    if finding.code not in _BY_COST and finding.cause not in (
        "per-sample-loop",
        "no-cudnn-rnn",
    ):
        return finding.severity == "warning" or finding.code in _FAILS_AS_INFO
    if finding.severity == "info":
        return False
    if finding.code == "small-steps":  # it is what remains when nothing else is to blame
        return seconds >= _SMALL_STEPS_AFTER_S
    if finding.cause == "validation":
        return steady.validations > 1
    clear = (finding.cost or 0) >= LIMITS.certain_cost and seconds >= LIMITS.certain_after_s
    return clear or seconds >= LIMITS.settled_after_s


def fails(finding: Finding, named: Set[str]) -> bool:
    if finding.severity == "warning":
        told_in_it = finding.cause if finding.code == "straggler" else None
        return not named.isdisjoint((finding.code, told_in_it, "warning"))
    return finding.code in named and finding.code in _FAILS_AS_INFO
