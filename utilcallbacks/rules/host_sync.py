"""A line such as `loss.item()` makes the CPU wait for the GPU.

Python normally runs ahead of the GPU and keeps its queue of work full. A synchronization, or sync,
stops Python until that queue is empty.

## Why it matters

After a sync, the GPU has nothing to do until Python launches more work. So the time that it takes
to load the next batch and start the next step is no longer hidden. The sync costs only as much as
the GPU idles afterwards.

## How to fix it

Keep values on the GPU as tensors, and read them once in many steps.

Before:

```python
total = 0
for batch in loader:
    total += train_step(batch).item()
print(total / len(loader))
```

After:

```python
total = 0
for batch in loader:
    total += train_step(batch).detach()
print(total.item() / len(loader))
```

Before, in Lightning, whose progress bar reads the value in every step:

```python
self.log("loss", loss, prog_bar=True)
```

After:

```python
self.log("loss", loss, prog_bar=True, on_step=False, on_epoch=True)
```

## When it is reported

A sync in your own code is a warning if it costs 10% of the training time, and info below that. One
inside a library is reported only if it is costly. One that the framework makes by design, as for
its progress bar or to copy a batch, has to cost twice as much: 20% for a warning and 10% for info.

If you remove one of several syncs, Python often just waits at the next. Syncs that have to go
together are therefore one finding, which names each.

## Causes

- `scalar-read`: a value is read by `.item()`, `float(t)`, `if t:` or printing a tensor. Keep it as
  a tensor. A `linalg` op may read its status, which its `_ex` form does not. `GradScaler` reads one
  unless the optimizer has `fused=True`. Lightning reads values for `prog_bar=True` and for loggers,
  and Hugging Face's Trainer does so for `logging_nan_inf_filter`.
- `data-dependent-shape`: the shape of the result depends on the data, as with a boolean index,
  `nonzero`, `unique`, or `one_hot` without `num_classes`. Use a form with a fixed shape, such as
  `torch.where`.
- `explicit`: the code calls `synchronize()`. Remove the call, unless you are timing something.
- No cause: a copy to the GPU blocks. For a single value, as in `torch.tensor(1.0, device=device)`,
  create it once or pass a Python number. For a batch, set `pin_memory=True` and move it with
  `non_blocking=True`. A batch's copy is not reported on MPS, which cannot pin memory.

## How to silence it

To keep one sync, put a comment on its line:

```python
total += loss.item()  # utilcallbacks: ignore[host-sync]
```
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ..analysis.idle_time import severity
from ..analysis.ignoring import is_ignored_at
from ..analysis.op_costs import places_of
from ..analysis.op_groups import OpGroup
from ..analysis.samples import recurs
from ..analysis.sync_points import SyncPoint
from ..records.base import Site
from ..records.findings import Finding, at
from ..records.timing import PhaseKind
from .core.context import Candidate, Context
from .core.rule import Check, Rule, Stage, Topic
from .core.settling import when_cost_is_clear
from .shared.ops import Wording, how_often, work_candidates
from .shared.sync_causes import SYNCHRONIZE, SyncCause, cause_of

CODE = "host-sync"

# By cause: what happens, and the advice.
_WORDING = {
    "scalar-read": (
        "A value is read from the GPU",
        "Keep the value as a tensor (add it up with .detach(), choose with torch.where) and read "
        "it once in many steps.",
    ),
    "data-dependent-shape": (
        "An output shape depends on the data",
        "Use a form whose output shape is fixed, such as torch.where or masked_fill in place of a "
        "boolean index, or give the op its size (num_classes, output_size).",
    ),
    "explicit": (SYNCHRONIZE.what, SYNCHRONIZE.advice),
    None: (
        "A value is sent up from the host",
        "Make the tensor once and keep it on the GPU, or pass a plain Python number.",
    ),
}
_LINALG_WITH_EX_FORM = ("linalg_inv", "linalg_solve", "linalg_cholesky", "linalg_lu_factor")


def check_traced(context: Context) -> Iterator[Candidate]:
    """Find the waits that traced steps made."""
    return work_candidates(context, CODE, _describe)


def _describe(group: OpGroup) -> Wording:
    work = group.works[0]
    what, advice = _WORDING.get(work.cause, _WORDING[None])
    if work.cause == "scalar-read" and work.op and work.op.startswith("linalg"):
        what = "A status is read from the GPU"
        advice = "Call it once on a batch of matrices, or less often."
        if work.op in _LINALG_WITH_EX_FORM:
            advice = f"Use torch.{work.op.replace('_', '.', 1)}_ex, which skips the check."
    op = f" ({work.op})" if work.op not in (None, "to", "synchronize") else ""
    return Wording(f"{what}{op} {how_often(group)}, so the host waits.", advice)


def check_others(context: Context) -> Iterator[Candidate]:
    """Find the waits that no traced work covers: a framework's own, and those of other steps."""
    if not context.run.on_gpu:
        return
    timing = context.timing
    works = (work for group in context.op_groups for work in group.works)
    traced = {place for work in works for place in places_of(timing, work)}
    by_cause: dict[tuple[SyncCause, Site | None], list[SyncPoint]] = defaultdict(list)
    for point in timing.syncs:
        is_covered = point in traced or not traced.isdisjoint(point.samples)
        was_traced = point.sync.gpu_ops or not point.samples
        recurring = was_traced or recurs(point.samples)
        cause = None if is_covered or not recurring else cause_of(point, context.run)
        if cause and not is_ignored_at(CODE, point.site):
            by_cause[cause, point.site].append(point)
    for (cause, site), points in by_cause.items():
        cost = timing.share(timing.gain_s(points))
        # What a framework does by design has to cost twice as much as a fault to be named.
        level = severity(cost / 2 if cause.by_design else cost)
        finding = Finding(
            code=CODE,
            cause=cause.name,
            severity=level or "info",
            message=f"{cause.what}, so the host waits.",
            advice=cause.advice,
            op=cause.op,
            cost=cost,
            **at(site),
        )
        yield Candidate(
            finding,
            syncs=points,
            name=cause.title and (f"{cause.title} at {site}" if site else cause.title),
            by_design=cause.by_design,
            is_quiet=level is None,
            explains_step=level == "warning",
        )


def _cost_in_collectives(finding: Finding, shares: Mapping[PhaseKind, float]) -> float:
    """All of them: a read of the GPU's result waits for whichever collective is still queued."""
    return sum(shares.values())


RULE = Rule(
    code=CODE,
    causes=("scalar-read", "data-dependent-shape", "explicit"),
    checks=(
        Check(check_traced, Stage.OPS),
        Check(check_others, Stage.TIME, "the rule about untraced syncs"),
    ),
    topic=Topic.PLACEMENT,
    order=50,
    is_settled=when_cost_is_clear,
    only_for_cost=True,
    can_begin_late=True,
    limited_by_input=True,
    cost_in_collectives=_cost_in_collectives,
)
