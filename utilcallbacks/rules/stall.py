"""`stalled`: steps have stopped finishing."""

from ..analysis.run import Run
from ..records.events import Stall
from ..records.findings import Finding, at
from ..records.units import duration

_FOR_A_BATCH = (
    "It waits for a batch",
    "Look for a stuck worker, lock or network read in the dataset; with no workers it shows here.",
)
_DUMP = "`py-spy dump --pid` shows every thread."
_PHASES = {
    "input": _FOR_A_BATCH,
    "epoch-start": _FOR_A_BATCH,
    "step": ("It is in a training step", f"Look at what this line waits for. {_DUMP}"),
    "validation": ("It is in a validation step", f"Look at what this line waits for. {_DUMP}"),
    "checkpoint": ("It is saving a checkpoint", "Check the disk or the network share."),
    "logging": ("It is in a logger", "Check the logger's disk or connection."),
    "callback": ("It is in a callback", f"Look at what this line waits for. {_DUMP}"),
}


def stall_findings(run: Run) -> list[Finding]:
    """One finding for each line that the run has hung on."""
    return [stall_finding(s) for s in {s.site: s for s in reversed(run.stalls)}.values()]


def stall_finding(stall: Stall) -> Finding:
    where, advice = _PHASES.get(stall.phase, ("It is between steps", _DUMP))
    inside = f", in {stall.inside}" if stall.inside else ""
    busy = "" if stall.util_pct is None else f" The GPU reads {stall.util_pct:.0f}% busy."
    message = (
        f"No step has finished for {duration(stall.seconds)}, after {stall.step:,} did. "
        f"{where}{inside}.{busy}"
    )
    return Finding(
        code="stalled", severity="warning", message=message, advice=advice, **at(stall.site)
    )
