"""All the rules, in the order in which a cause hides its symptoms."""

from collections.abc import Callable
from typing import Any

from ..records.findings import Finding, ranked
from ..records.run import Run
from .card import card_findings
from .job.waiting import without_waiting
from .memory import memory_findings
from .not_used import explain
from .readings import degraded_findings, reading_findings
from .speed import speed_findings
from .stall import stall_findings
from .unused import unused_findings

# Runs one part, named for the user, and may give None if it failed.
Attempt = Callable[..., Any]


def directly(part: str, function: Callable[..., Any], *args: Any) -> Any:
    """The `Attempt` that catches nothing."""
    return function(*args)


def diagnose(run: Run, attempt: Attempt = directly) -> list[Finding]:
    """The findings that stand: warnings first, then by cost. It reads only the record."""
    found: list[Finding] = []
    if run.build and not run.on_gpu:
        found += filter(None, [attempt("the gpu-not-used rule", explain, run.machine, run.build)])
    # A model that is on the CPU by mistake is one finding. All else would change with the fix.
    if not any(finding.severity == "warning" for finding in found):
        in_time = attempt("the rules about ops and time", speed_findings, run) or []
        found += without_waiting(run, in_time)
    for name, rule in (
        ("memory", memory_findings),
        ("the card", card_findings),
        ("other cards", unused_findings),
        ("stalls", stall_findings),
        ("missing readings", reading_findings),
    ):
        found += attempt(f"the rules about {name}", rule, run) or []
    found += degraded_findings(run)
    return ranked(finding for finding in found if finding.code not in run.start.ignore)
