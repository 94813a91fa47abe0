"""Training hangs: no step has finished within `stall_timeout`.

The warning is printed during the hang. It says which part of the loop is stuck, and on which line.

## Why it matters

A run that hangs keeps its GPUs and prints nothing, often until someone notices.

## How to fix it

Look at what the line is waiting for, such as a data loader's worker, a lock, the network or another
rank. `py-spy dump --pid PID` shows the stack of every thread.

Before, in a dataset that waits forever for a server:

```python
image = requests.get(url).content
```

After:

```python
image = requests.get(url, timeout=10).content
```

## When it is reported

It is always a warning. By default, the limit is ten times the longest step so far, and at least 30
seconds. A callback or a logger gets ten times that. Set `stall_timeout` to choose the limit.

A first step, a compilation, a checkpoint and the end of a validation can rightly be slow, and are
given 30 minutes. A TensorFlow graph counts as compiling while the process uses the CPU, the GPU is
not fully busy and no Python op runs.

In a distributed job, one finding names the ranks that the others wait for. A process cannot report
its own hang if that is in a call that holds the GIL.

The monitor cannot end a hang. `fail_on` raises on the training thread, so only if training resumes.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from ..analysis.job import JobView
from ..records.events import Stall
from ..records.findings import Finding, at
from ..records.job import IN_A_COLLECTIVE, Hang, RankSummary
from ..records.units import duration, ranks
from .core.context import Context
from .core.rule import Check, JobCheck, Rule, Topic

CODE = "stalled"

_DUMP = "`py-spy dump --pid` shows every thread."
_LOOK_AT_LINE = f"Look at what this line waits for. {_DUMP}"
_FOR_A_BATCH = (
    "It waits for a batch",
    "Look for a stuck worker, lock or network read in the dataset; with no workers it shows here.",
)
# By phase: where the run is, and the advice.
_PHASES = {
    "input": _FOR_A_BATCH,
    "epoch-start": _FOR_A_BATCH,
    "step": ("It is in a training step", _LOOK_AT_LINE),
    "validation": ("It is in a validation step", _LOOK_AT_LINE),
    "checkpoint": ("It is saving a checkpoint", "Check the disk or the network share."),
    "logging": ("It is in a logger", "Check the logger's disk or connection."),
    "callback": ("It is in a callback", _LOOK_AT_LINE),
}
# By the state of a hang whose rank cannot say where it is: what is known, and the advice.
_UNREACHABLE = {
    "silent": (
        "There is no answer from {who}: killed, frozen, or in a call that holds Python's lock.",
        "Look at that process, and at its machine's log for an out-of-memory kill. "
        "`py-spy dump --pid` shows where it is.",
    ),
    "unwatched": (
        "The ranks that have a monitor all wait in a collective, and {who} without one cannot "
        "be seen.",
        "Give every rank a monitor, or look at that process with `py-spy dump --pid`.",
    ),
    "ended": (
        "The others wait for {who}, where the fit has ended.",
        "Look for an error there. Otherwise give each rank the same number of batches, and stop "
        "all ranks together.",
    ),
}
_DEADLOCK_ADVICE = (
    "Every rank waits in a collective. Check that all make the same ones in the same order "
    "(TORCH_DISTRIBUTED_DEBUG=DETAIL), and check the network."
)


def check(context: Context) -> Iterator[Finding]:
    """Find the first stall on each line that the run has hung on."""
    first_by_line = {stall.site: stall for stall in reversed(context.run.stalls)}
    return map(stall_finding, first_by_line.values())


def check_job(job: JobView) -> Iterator[Finding]:
    """Find the ranks that a job has waited for. When one rank hangs, they all stop."""
    first_by_place = {}
    for hang in reversed(job.hangs):
        has_line = hang.state in ("behind", "together")
        first_by_place[hang.ranks, has_line, hang.stall.site if has_line else None] = hang
    return (hang_finding(hang) for hang in first_by_place.values() if hang.state != "excused")


def stall_finding(stall: Stall) -> Finding:
    """The finding for one process's stall."""
    where, advice = _PHASES.get(stall.phase, ("It is between steps", _DUMP))
    inside = f", in {stall.inside}" if stall.inside else ""
    busy = "" if stall.util_pct is None else f" The GPU reads {stall.util_pct:.0f}% busy."
    message = (
        f"No step has finished for {duration(stall.seconds)}, after {stall.step:,} did. "
        f"{where}{inside}.{busy}"
    )
    return Finding(code=CODE, severity="warning", message=message, advice=advice, **at(stall.site))


def hang_finding(hang: Hang) -> Finding:
    """The finding for a job's stall, about the ranks that the others wait for."""
    stall = hang.stall
    who = ranks(hang.ranks)
    if hang.state in _UNREACHABLE:  # the stall's line is that of a rank that waits, so is left out
        what, advice = _UNREACHABLE[hang.state]
        return Finding(
            code=CODE,
            severity="warning",
            message=f"No step has finished for {duration(stall.seconds)}. {what.format(who=who)}",
            advice=advice,
            ranks=list(hang.ranks),
        )
    finding = replace(stall_finding(stall), ranks=list(hang.ranks))
    if hang.state == "behind":
        return replace(finding, message=f"{finding.message} The other ranks wait for {who}.")
    if stall.inside == IN_A_COLLECTIVE:
        return replace(finding, advice=_DEADLOCK_ADVICE)
    return finding


def _stands_in_job(finding: Finding, rank: RankSummary, job: JobView) -> bool:
    """Each rank's own stall gives way to the finding that says whom they wait for."""
    return not job.hangs


RULE = Rule(
    code=CODE,
    checks=(Check(check, part="the rules about stalls"),),
    job_checks=(JobCheck(check_job, "the rule about hangs"),),
    topic=Topic.HARDWARE,
    order=440,
    blames_one_rank=True,
    stands_in_job=_stands_in_job,
    needs_roll_call=True,
)
