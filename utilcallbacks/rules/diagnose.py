"""All the rules, in the order in which a cause hides its symptoms."""

from ..analysis.run import Run
from ..records.findings import Finding, ranked
from .attempt import SPEED_RULES, Attempt, directly
from .card import card_findings
from .job.waiting import without_waiting
from .memory import memory_findings
from .not_used import explain
from .readings import degraded_findings, reading_findings
from .speed import speed_findings
from .stall import stall_findings
from .unused import unused_findings


def diagnose(run: Run, attempt: Attempt = directly) -> list[Finding]:
    """The findings that stand: warnings first, then by cost. It reads only the record."""
    found: list[Finding] = []
    if run.build and not run.on_gpu:
        found += filter(None, [attempt("the gpu-not-used rule", explain, run.machine, run.build)])
    # A model that is on the CPU by mistake is one finding. All else would change with the fix.
    if not any(finding.severity == "warning" for finding in found):
        in_time = attempt(SPEED_RULES, speed_findings, run, attempt) or []
        own = attempt("the rule about time in collectives", without_waiting, run, in_time)
        found += in_time if own is None else own
    found += attempt("the rules about memory", memory_findings, run, attempt) or []
    found += attempt("the rules about the card", card_findings, run, attempt) or []
    found += attempt("the rules about other cards", unused_findings, run, attempt) or []
    found += attempt("the rules about stalls", stall_findings, run) or []
    found += attempt("the rules about missing readings", reading_findings, run) or []
    found += degraded_findings(run)
    return ranked(finding for finding in found if finding.code not in run.start.ignore)
