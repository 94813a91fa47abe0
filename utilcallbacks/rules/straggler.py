"""One rank of a distributed job is slower than the others, and they wait for it.

The finding names the rank, and the reason if it can be told.

## Why it matters

The whole job runs at the speed of its slowest rank. That rank is hard to spot, because all ranks
show the same step time, and a GPU that waits in a collective may show as 100% busy.

## How to fix it

Fix the cause that the finding quotes. A common one is extra work that only rank 0 does.

Before:

```python
if rank == 0:
    plot_predictions(batch)
```

After:

```python
if rank == 0 and step % 1000 == 0:
    plot_predictions(batch)
```

## When it is reported

Each rank times its collectives, and the slow rank is the one that waits least. The cost is the gap
between it and the next rank that waits. It is a warning from 10% of the training time, and info
from 5%.

Up to half of the ranks can be stragglers together. If more are slow, their own findings say why.
[The guide](../guide/many-gpus.md#find-the-slow-rank) has more.

## Causes

- Another finding's code, such as [`input-bound`](input-bound.md) or [`throttled`](throttled.md):
  the slow rank has that problem, and the fix is the same. `fail_on` with that code also matches
  this finding.
- `uneven-inputs`: the rank has more batches, or larger ones. Give every rank the same.
- `gpu-work`: the rank's GPU takes longer over its work. It may be a slower GPU, have larger
  samples, or run code that the others skip.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..analysis.idle_time import severity
from ..analysis.job import cycle_s, min_wait_s, timed_ranks
from ..records.findings import Finding
from ..records.job import RankSummary
from ..records.thresholds import LIMITS
from ..records.timing import PhaseKind
from ..records.units import duration, ranks
from .core.policy import subject
from .core.registry import rule_for
from .core.rule import Rule, Topic, one_per_run
from .core.settling import when_cost_is_clear
from .shared.explanation import Explanation

CODE = "straggler"

_INPUT = "Look at its storage, its share of the CPU cores, and whether its samples are larger."
_EXTRA_WORK = "Run that work less often, move it to a background thread, or share it out."
# By phase: what a rank does in it, the code of that fault, and the advice.
_PHASES: dict[PhaseKind, tuple[str, str, str]] = {
    "input": ("waiting for its input", "input-bound", _INPUT),
    "transfer": ("copying its input to the GPU", "input-bound", _INPUT),
    "epoch-start": ("starting its input in each epoch", "epoch-start-stall", _INPUT),
    "callback": ("in callbacks", "loop-overhead", _EXTRA_WORK),
    "logging": ("logging", "loop-overhead", _EXTRA_WORK),
    "checkpoint": ("saving checkpoints", "loop-overhead", _EXTRA_WORK),
    "loop": ("between its steps", "loop-overhead", _EXTRA_WORK),
    "garbage-collection": ("collecting garbage", "loop-overhead", "Call gc.freeze() after set-up."),
}


class Lag(NamedTuple):
    """The fact that some ranks are slower than the rest."""

    finding: Finding
    because: Finding | None  # the slowest rank's own finding that explains it
    waiting: dict[int, float]  # for each rank that waits, the share of its time that it waits


def find_lag(summaries: Sequence[RankSummary]) -> Lag | None:
    """Find the slow ranks of the whole run, or else those since its steps became slower.

    This is not a `JobCheck`, because the merging of the ranks' findings needs more than a finding.
    """
    whole = _lag(summaries)
    lately = [replace(rank, standing=s) for rank in summaries if (s := rank.standing.lately)]
    if (whole and whole.finding.severity == "warning") or len(lately) < len(summaries):
        return whole
    late = _lag(lately)
    if not late or (late.finding.cost or 0) < LIMITS.certain_cost:
        return whole
    message = f"{late.finding.message} The cost is of the time since steps became slower."
    return Lag(replace(late.finding, message=message), late.because, whole.waiting if whole else {})


def _lag(summaries: Sequence[RankSummary]) -> Lag | None:
    """Compare the rank that waits least with the median one.

    More than half of the job being slow is no lag: those ranks' own findings say so.
    """
    timed = sorted(timed_ranks(summaries), key=_in_collectives)
    if len(timed) < 2:
        return None
    slowest = timed[0]
    typical = timed[len(timed) // 2]
    floor = _in_collectives(slowest)
    gap = _in_collectives(typical) - floor
    waiting = [rank for rank in timed if _in_collectives(rank) - floor > gap / 2]
    if not waiting or gap * cycle_s(typical) < min_wait_s(typical):
        return None
    cost = round(_in_collectives(waiting[0]) - floor, 4)
    if not (level := severity(cost)):
        return None
    slow = timed[: len(timed) - len(waiting)]
    because = _own_finding(slowest, typical, gap)
    cause, why, advice = _quote(because) if because else _explain(slowest, typical, gap)
    finding = Finding(
        code=CODE,
        cause=cause,
        severity=level,
        message=f"{_who_waits(waiting, slow, typical, gap)} {why}",
        advice=advice,
        cost=cost,
        ranks=sorted(rank.rank for rank in slow),
    )
    if because:
        finding = replace(
            finding,
            file=because.file,
            line=because.line,
            source=because.source,
            layer=because.layer,
        )
    return Lag(finding, because, {rank.rank: _in_collectives(rank) - floor for rank in waiting})


def _in_collectives(rank: RankSummary) -> float:
    return rank.standing.in_collectives or 0


def _who_waits(
    waiting: Sequence[RankSummary], slow: Sequence[RankSummary], typical: RankSummary, gap: float
) -> str:
    """The message's first sentence."""
    is_one = len(waiting) == 1
    who = f"Rank {waiting[0].rank} waits" if is_one else f"{len(waiting):,} ranks wait"
    text = f"{who} {duration(gap * cycle_s(typical))} a step for {ranks(s.rank for s in slow)}"
    place = ", ".join(filter(None, (slow[0].notes.host, slow[0].notes.devices)))
    if place and len(slow) == 1:
        text += f" ({place})"
    if (typical.standing.util_pct or 0) >= 100 * LIMITS.gpu_bound_util:
        text += f", which {'its card counts' if is_one else 'their cards count'} as busy time"
    return f"{text}."


def _own_finding(slow: RankSummary, typical: RankSummary, gap: float) -> Finding | None:
    """The slow rank's finding that costs it most beyond what it costs a rank that waits."""
    theirs = {subject(finding): finding.cost or 0 for finding in typical.notes.findings}
    beyond = [
        ((finding.cost or 0) - theirs.get(subject(finding), 0), finding)
        for finding in slow.notes.findings
        if not rule_for(finding.code).is_fallback
    ]
    if slow.standing.on_gpu is False and typical.standing.on_gpu:
        beyond = [(1, f) for f in slow.notes.findings if f.code == "gpu-not-used"] or beyond
    excess, finding = max(beyond, key=lambda pair: pair[0], default=(0, None))
    return finding if excess >= gap / 2 else None


def _quote(finding: Finding) -> Explanation:
    title = f"{finding.code}/{finding.cause}" if finding.cause else finding.code
    return Explanation(finding.code, f"The cause is {title}: {finding.message}", finding.advice)


def _explain(slow: RankSummary, typical: RankSummary, gap: float) -> Explanation:
    """Why a rank is slow, from how it differs from a typical one."""
    excess = {
        kind: share - typical.standing.lost.get(kind, 0)
        for kind, share in slow.standing.lost.items()
        if kind in _PHASES
    }
    worst = max(excess, key=lambda kind: excess[kind], default=None)
    if worst and excess[worst] >= gap / 2:
        doing, code, advice = _PHASES[worst]
        longer = duration(excess[worst] * cycle_s(slow))
        return Explanation(code, f"It spends {longer} a step longer {doing}.", advice)
    if 1 - cycle_s(slow) / cycle_s(typical) >= gap / 2:
        why = "It has more batches, and the others wait while it works through them."
        return Explanation("uneven-inputs", why, "Give each rank the same number of batches.")
    why = f"Its own work takes {_own_work(slow)} a step, against {_own_work(typical)}"
    own = slow.notes
    usual = typical.notes
    if own.card_name and usual.card_name and own.card_name != usual.card_name:
        why += f", on another kind of card: {own.card_name}, against {usual.card_name}."
        return Explanation("gpu-work", why, "Use cards of one kind, or give it smaller batches.")
    if own.batch_size and usual.batch_size and own.batch_size > usual.batch_size:
        why += f", on batches of {own.batch_size}, against {usual.batch_size}."
        return Explanation("uneven-inputs", why, "Give each rank batches of the same size.")
    if (slow.standing.util_pct or 0) >= 100 * (1 - gap / 2):
        advice = (
            "Check whether its samples are larger or it runs code that the others skip. If not, "
            "try another card: this one may be slow."
        )
        return Explanation("gpu-work", f"{why}, and its GPU is busy with it.", advice)
    advice = "Check whether it runs code that the others skip, or has fewer CPU cores to itself."
    return Explanation(None, f"{why}.", advice)


def _own_work(rank: RankSummary) -> str:
    """A rank's time for each step outside collectives."""
    return duration(cycle_s(rank) * (1 - _in_collectives(rank)))


RULE = Rule(
    code=CODE,
    causes=("uneven-inputs", "gpu-work"),  # or the code of another rule
    topic=Topic.MANY_GPUS,
    order=400,
    is_settled=when_cost_is_clear,
    subject=one_per_run,
    blames_one_rank=True,
    fails_by_cause=True,
    only_for_cost=True,
)
