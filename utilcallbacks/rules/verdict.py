"""The run in one line."""

from collections.abc import Sequence

from ..records.findings import Finding, RanOn, Verdict
from ..records.run import Run
from ..records.thresholds import LIMITS
from ..records.units import percent, plural
from .budget import Budget

_ENDINGS = {"failed": "Stopped by {error}.", "interrupted": "Interrupted.", "finished": ""}


def verdict(run: Run, findings: Sequence[Finding]) -> Verdict:
    """`findings` are the ones that stand, ranked."""
    warnings = [finding for finding in findings if finding.severity == "warning"]
    ran_on = _ran_on(run, warnings)
    costly = [f for f in warnings if (f.cost or 0) >= LIMITS.warn_cost]
    top = max(costly, key=lambda finding: finding.cost or 0, default=None)
    parts = [_where(run, ran_on)]
    if run.util_pct is not None:
        parts.append(f"GPU busy {run.util_pct:.0f}% of the time.")
    if top:
        cause = f"/{top.cause}" if top.cause else ""
        parts.append(f"Held back most by {top.code}{cause}, at about {top.cost:.0%} of the run.")
    elif warnings:
        parts.append(f"{plural(len(warnings), 'warning')}.")
    elif run.on_gpu and not Budget(run).judged:
        parts.append("Too short to judge its speed.")
    if run.unseen:
        parts.append(f"Not seen: {'; '.join(run.unseen[:3]).rstrip('.')}.")
    if run.end:
        parts.append(_ENDINGS[run.end.outcome].format(error=run.end.error))
    return Verdict(ran_on, top.code if top else None, " ".join(filter(None, parts)))


def _ran_on(run: Run, warnings: Sequence[Finding]) -> RanOn:
    if run.placement is None:
        return "unknown"
    if not run.on_gpu:
        return "cpu"
    return "mixed" if any(f.code in ("cpu-op", "cpu-tensor") for f in warnings) else "gpu"


def _where(run: Run, ran_on: RanOn) -> str:
    if run.start.adapter == "command":
        return (
            "the program was watched from outside, so the placement of its weights and ops was "
            "not seen."
        )
    if run.placement is None:
        return "the weights could not be read, so where it ran is not known."
    if ran_on == "cpu":
        return "ran on the CPU: 0% of the weights were on a GPU."
    trace = run.traces.get("train")
    evidence = f"{percent(run.placement.on_gpu_pct or 0)} of weights"
    if trace and trace.on_gpu_pct is not None:
        evidence += f" and {percent(trace.on_gpu_pct)} of ops"
    mixed = ", with some work on the CPU" if ran_on == "mixed" else ""
    return f"ran on the GPU{mixed} ({evidence} there)."
