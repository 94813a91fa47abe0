"""What the verdict goes by when the rule about ops has failed. It uses none of that rule's code."""

from ..analysis.run import Run
from .attempt import ALL_RULES, OP_COSTS, OP_RULE, SPEED_RULES, TIME_SHARES

# Small work, and a library's, is a warning only by its cost.
_NEEDED_TO_JUDGE = (ALL_RULES, SPEED_RULES, OP_RULE, OP_COSTS, TIME_SHARES)


def has_unjudged_cpu_work(run: Run) -> bool:
    """Whether tensors or recurring ops were seen on the CPU, and a failure may have hidden that."""
    if not any(failure.part in _NEEDED_TO_JUDGE for failure in run.degraded):
        return False
    codes = {"cpu-op", "cpu-tensor"}.difference(run.start.ignore)
    strays = run.worst_placement.strays if run.worst_placement else ()
    if "cpu-tensor" in codes and any(not stray.offloaded for stray in strays):
        return True
    for work in (seen.work for seen in run.work() if seen.recurs):
        ignored = {code for site in (work.site, *work.related) if site for code in site.ignored}
        if work.code in codes and work.cause != "offload" and not ignored & {work.code, "*"}:
            return True
    return False
