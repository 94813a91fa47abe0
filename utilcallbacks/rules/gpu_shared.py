"""Other processes are using the same GPU.

The finding says how many there are, and how busy they keep the GPU or how much memory they hold.

## Why it matters

Their work slows yours down. It also counts in the utilization that is shown, so your run can look
busier than it is.

## How to fix it

Use a free GPU, or wait for the other job. `nvidia-smi` lists the processes on each GPU.

Before:

```sh
python train.py
```

After:

```sh
CUDA_VISIBLE_DEVICES=1 python train.py
```

## When it is reported

It is a warning if other processes keep the GPU busy for 10% of the run, and info from 5%. It is
also info if they only hold a tenth of its memory or more.

It is detected only on NVIDIA GPUs, and not where the driver hides other processes. It is not
reported on Windows, whose driver lists every program on the desktop.
"""

from collections.abc import Iterator

from ..analysis.idle_time import severity
from ..analysis.job import JobView
from ..records.findings import Finding
from ..records.job import RankSummary
from ..records.units import size
from .core.context import Context
from .core.rule import Check, Rule, Topic
from .core.settling import when_cost_is_clear

CODE = "gpu-shared"
# Another process that holds less of the GPU's memory is a stray context or a desktop.
MIN_MEMORY_SHARE = 0.10

_ADVICE = "Use a free card (CUDA_VISIBLE_DEVICES), or wait for the other job; nvidia-smi lists it."


def check(context: Context) -> Iterator[Finding]:
    """Find other processes, on the GPU where they do most."""
    run = context.run
    if not (uses := run.gpu_uses()):
        return
    gpu, use = max(uses, key=lambda pair: (pair[1].strangers_busy_s, pair[1].strangers_bytes))
    if not use.strangers or gpu.wddm:  # Windows lists the whole desktop
        return
    who = "another process" if use.strangers == 1 else f"{use.strangers} other processes"
    cost = round(run.share_of_elapsed(use.strangers_busy_s), 4)
    if level := severity(cost):
        message = (
            f"{gpu.device.label} is shared with {who}, busy {cost:.0%} of the time. "
            "The GPU figures here include that work."
        )
        yield Finding(code=CODE, severity=level, message=message, advice=_ADVICE, cost=cost)
    elif gpu.listed and gpu.capacity and use.strangers_bytes >= MIN_MEMORY_SHARE * gpu.capacity:
        message = f"{size(use.strangers_bytes)} of {gpu.device.label} is held by {who}"
        yield Finding(code=CODE, severity="info", message=message, advice=_ADVICE)


def _stands_in_job(finding: Finding, rank: RankSummary, job: JobView) -> bool:
    """Where the driver hides PIDs, a rank takes the job's other ranks for other processes."""
    notes = rank.notes
    ours = max((job.ranks_by_gpu[notes.host, gpu] - 1 for gpu in notes.card_ids), default=0)
    if finding.cost is None:  # they only hold memory, as a rank's stray context does
        ours += job.ranks_by_finding[notes.host, "stray-context"]
    return not 0 < notes.strangers <= ours


RULE = Rule(
    code=CODE,
    checks=(Check(check),),
    topic=Topic.HARDWARE,
    order=310,
    # Its severity comes from its cost, but it is not `only_for_cost`: the GPU is still shared on
    # a rank that would gain nothing from having it alone.
    is_settled=when_cost_is_clear,
    stands_in_job=_stands_in_job,
)
