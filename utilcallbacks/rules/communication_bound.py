"""Every rank of a distributed job spends much of its time in collectives.

The time goes to exchanging gradients, or to waiting for whichever rank is slowest in each step.

## Why it matters

Adding more GPUs then adds little speed.

## How to fix it

Exchange gradients less often, with a larger batch or gradient accumulation, or exchange them in
bf16. If batches differ in length, group them by length. Between machines, set `NCCL_DEBUG=INFO` to
check that NCCL uses the fast network.

Before, in Lightning:

```python
trainer = Trainer(devices=8)
```

After, which also makes the effective batch four times as large:

```python
trainer = Trainer(devices=8, accumulate_grad_batches=4)
```

In a hand-written DDP loop, accumulate under `model.no_sync()`, or every backward pass still
exchanges its gradients.

## When it is reported

Even the rank that waits least has to spend a quarter of its time in collectives. It is a warning if
that comes to 10 ms a step or more, and info otherwise. If the ranks always wait for the same one,
the finding is [`straggler`](straggler.md).
"""

from collections.abc import Iterator

from ..analysis.job import JobView, cycle_s, min_wait_s, missing_ranks, timed_ranks
from ..records.findings import Finding
from ..records.units import duration, ranks
from .core.rule import JobCheck, Rule, Topic
from .core.settling import when_cost_is_clear

CODE = "communication-bound"
# A healthy job has some exchange left over after each backward pass, and some jitter.
MIN_SHARE = 0.25
# Less than this a step is latency and the scheduler's noise, and is not a warning.
MIN_WARNING_S = 0.010


def check(job: JobView) -> Iterator[Finding]:
    """Find time in collectives that even the slowest rank has."""
    timed = timed_ranks(job.summaries)
    if not timed or len(timed) < len(job.summaries):
        return
    slowest = min(timed, key=lambda rank: rank.standing.held or 0)
    held = slowest.standing.held or 0
    cost = round(held - min_wait_s(slowest) / cycle_s(slowest), 4)
    if cost < MIN_SHARE:
        return
    held_s = held * cycle_s(slowest)
    each = f"at least {duration(held_s)} a step in collectives"
    if missing := missing_ranks(job.summaries, job.world_size):
        message = (
            f"Each rank that is seen spends {each}: in the exchange itself, or waiting for "
            f"{ranks(missing)}, of which nothing is known."
        )
        advice = "To tell which, monitor every rank, and read rank 0's report or all the records."
    else:
        message = (
            f"Every rank spends {each}: in the exchange itself, or waiting for whichever rank is "
            "slowest in that step."
        )
        advice = (
            "Exchange less often, with a larger batch or gradient accumulation, or less, with bf16 "
            "gradients. If batches differ in length, group them by length. Between machines, check "
            "that the fast network is used (with NCCL, set NCCL_DEBUG=INFO)."
        )
    yield Finding(
        code=CODE,
        severity="warning" if held_s >= MIN_WARNING_S else "info",
        message=message,
        advice=advice,
        cost=cost,
        ranks=sorted(rank.rank for rank in timed),
    )


RULE = Rule(
    code=CODE,
    job_checks=(JobCheck(check),),
    topic=Topic.MANY_GPUS,
    order=410,
    is_settled=when_cost_is_clear,
    only_for_cost=True,
)
