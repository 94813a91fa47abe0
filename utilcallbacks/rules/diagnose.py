"""All the rules, in the order in which a cause hides its symptoms."""

from collections.abc import Callable, Iterable
from typing import Any

from ..records.findings import Finding
from ..records.run import Run
from . import steps
from .between import between_findings
from .budget import Budget
from .card import card_findings
from .host import host_findings
from .input import input_findings, unseen_input
from .loop import loop_findings
from .memory import memory_findings
from .not_used import explain
from .readings import degraded_findings, reading_findings
from .stall import stall_findings

# Runs one part, named for the user, and may give None if it failed.
Attempt = Callable[..., Any]

_IN_STEP = ("cpu-op", "cpu-tensor", "host-transfer", "host-sync", "host-code")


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
        found += attempt("the rules about ops and time", _ops_and_time, run) or []
    for name, rule in (
        ("memory", memory_findings),
        ("the card", card_findings),
        ("stalls", stall_findings),
        ("missing readings", reading_findings),
    ):
        found += attempt(f"the rules about {name}", rule, run) or []
    found += degraded_findings(run)
    return ranked(finding for finding in found if finding.code not in run.start.ignore)


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """What ended the run comes first; a warning with no measured cost follows those with one."""
    return sorted(
        findings, key=lambda f: (f.severity != "warning", f.code != "out-of-memory", -(f.cost or 0))
    )


def _ops_and_time(run: Run) -> list[Finding]:
    budget = Budget(run)
    host, slow = host_findings(run, budget), steps.slow_settings(budget)
    if any(finding.cause != "no-cudnn-rnn" for finding in slow):  # a debugging mode
        host = [finding for finding in host if finding.code not in ("host-code", "host-sync")]
    if not budget.judged:
        return host + slow
    found = input_findings(budget) + steps.recompiling(budget)
    if not run.on_gpu:
        return host + slow + found
    loop = loop_findings(budget)
    if emptying := next((f for f in loop if f.cause == "empty-cache"), None):
        host = [f for f in host if (f.file, f.line) != (emptying.file, emptying.line)]
    found += loop + steps.arithmetic(budget) + between_findings(budget)
    if any(finding.severity == "warning" for finding in slow):
        return host + slow + found
    if looped := steps.per_sample_loop(budget):
        # Python's own time in the loop, and a read for each sample, are its symptoms.
        symptoms = ("host-code", "host-sync")
        host = [f for f in host if f.code not in symptoms or not _near(f, looped)]
        return [*host, *slow, *found, looped]
    explained = sum(
        f.cost or 0 for f in host + loop if f.code in _IN_STEP or f.cause == "empty-cache"
    )
    rest = (None if explained else unseen_input(budget)) or steps.small_steps(budget, explained)
    return [*host, *slow, *found, *filter(None, [rest])]


def _near(finding: Finding, loop: Finding) -> bool:
    return finding.file == loop.file and -2 <= (finding.line or 0) - (loop.line or 0) <= 10
