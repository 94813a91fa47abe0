"""The GPU idles inside the step for 40% of the run or more, and nothing else explains it.

Launching the work takes longer than running it. That is normal for a small model. Use a larger
batch, `torch.compile` or `steps_per_execution`; for a very small model the CPU may be faster. It
needs the driver's utilization, so it is not found on a MIG slice or without NVML.

```python
# Before
model.compile(optimizer="adam", loss="mse")
# After
model.compile(optimizer="adam", loss="mse", steps_per_execution=32)
```
"""

from collections.abc import Iterator

from ..analysis.job import JobView
from ..analysis.run import Run
from ..records.findings import Finding
from ..records.job import RankSummary
from ..records.thresholds import LIMITS
from ..records.units import amount
from .core.context import Candidate, Context, total_cost
from .core.rule import Check, Rule, Stage
from .core.settling import after_a_long_wait
from .shared.remainder import explained_share

CODE = "small-steps"
# With fewer weights than this, the CPU may train the model faster.
MIN_WEIGHTS_FOR_GPU = 1_000_000

_AROUND_A_STEP = ("input", "transfer", "loop")


def check(context: Context) -> Iterator[Candidate]:
    """Find idle time inside the step, beyond what the other candidates explain."""
    if any(candidate.inferred for candidate in context.candidates):
        return
    timing = context.timing
    cost = round(timing.share(timing.usual_step_idle_s) - explained_share(context), 4)
    # Work on another stream leaves the watched one empty, so only the driver can say this.
    if timing.steady.measured_s < LIMITS.min_measured_s or cost < LIMITS.small_steps_idle:
        return
    queued_s = sum(sample.hidden_s for sample in timing.sampled)
    if timing.share(queued_s) > 1 - LIMITS.small_steps_idle / 2:
        return  # the stream was full, whatever the driver said
    # Larger steps also spread the loop's time around each, unless a warning has that time already.
    around = (p for p in timing.phases if p.mode == "train" and p.kind in _AROUND_A_STEP)
    around_s = min(sum(phase.wait_s for phase in around), timing.idle_s - timing.step_idle_s)
    warned = total_cost(wait for wait in context.found("input-bound") if wait.is_warning)
    cost = round(min(cost + max(timing.share(around_s) - warned, 0), 1), 4)
    yield Candidate(_finding(context.run, cost), inferred=True)


def _finding(run: Run, cost: float) -> Finding:
    normal = "Low utilization is normal"
    advice = f"Give each step more work, with a larger batch or {run.framework.fuse_option}."
    if run.placement:
        normal += f" for {amount(run.placement.weights)} weights"
        if batch_size := run.pipeline("train").batch_size:
            normal += f" and a batch of {batch_size}"
        if run.placement.weights < MIN_WEIGHTS_FOR_GPU:
            advice += " For a model this small, the CPU may be faster."
    return Finding(
        code=CODE,
        severity="warning",
        message="Each step has too little work to keep the GPU busy: launching it takes longer "
        f"than running it. {normal}.",
        advice=advice,
        cost=cost,
    )


def _stands_in_job(finding: Finding, rank: RankSummary, job: JobView) -> bool:
    """A hang explains the idle time of the rank that hung."""
    return rank.rank not in job.hung_ranks


RULE = Rule(
    code=CODE,
    checks=(Check(check, Stage.REMAINDER),),
    order=140,
    is_settled=after_a_long_wait,  # it is what remains when nothing else is to blame
    only_for_cost=True,
    min_cost=LIMITS.small_steps_idle,
    is_fallback=True,
    cost_in_collectives=lambda finding, shares: shares.get("step", 0),
    stands_in_job=_stands_in_job,
)
