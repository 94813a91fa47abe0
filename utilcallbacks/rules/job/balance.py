"""`straggler` and `communication-bound`, from the time that each rank spends in collectives.

All ranks take as long over a step, and one that waits may read 100% busy. What tells them apart
is that the others wait for the slow one, which itself waits least.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ...analysis.idle_time import severity
from ...records.findings import Finding, subject
from ...records.job import Summary
from ...records.thresholds import LIMITS
from ...records.timing import PhaseKind
from ...records.units import duration, ranks

_INPUT = "Look at its storage, its share of the CPU cores, and whether its samples are larger."
_ONLY_THERE = "Run that work less often, move it to a background thread, or share it out."
# What a rank does in each phase, the code of that fault, and the fix.
_PHASES: dict[PhaseKind, tuple[str, str, str]] = {
    "input": ("waiting for its input", "input-bound", _INPUT),
    "transfer": ("copying its input to the GPU", "input-bound", _INPUT),
    "epoch-start": ("starting its input in each epoch", "epoch-start-stall", _INPUT),
    "callback": ("in callbacks", "loop-overhead", _ONLY_THERE),
    "logging": ("logging", "loop-overhead", _ONLY_THERE),
    "checkpoint": ("saving checkpoints", "loop-overhead", _ONLY_THERE),
    "loop": ("between its steps", "loop-overhead", _ONLY_THERE),
    "garbage-collection": ("collecting garbage", "loop-overhead", "Call gc.freeze() after set-up."),
}


class Lag(NamedTuple):
    """Some ranks are slower than the rest."""

    finding: Finding
    because: Finding | None  # the slowest rank's own finding that explains it
    leads: dict[int, float]  # for each rank that waits, the share of its time that it waits


class _Reason(NamedTuple):
    cause: str | None
    message: str
    advice: str | None


def straggler(summaries: Sequence[Summary]) -> Lag | None:
    """The slow ranks of the whole run, or else those since its steps became slower."""
    lag = _lag(summaries)
    lately = [replace(rank, standing=s) for rank in summaries if (s := rank.standing.lately)]
    if (lag and lag.finding.severity == "warning") or len(lately) < len(summaries):
        return lag
    new = _lag(lately)
    if not new or (new.finding.cost or 0) < LIMITS.certain_cost:
        return lag
    message = f"{new.finding.message} The cost is of the time since steps became slower."
    return Lag(replace(new.finding, message=message), new.because, lag.leads if lag else {})


def _lag(summaries: Sequence[Summary]) -> Lag | None:
    """More than half of the job being slow is no lag: those ranks' own findings tell of it."""
    timed = sorted(_timed(summaries), key=_in_collectives)
    if len(timed) < 2:
        return None
    slowest = timed[0]
    typical = timed[len(timed) // 2]
    least = _in_collectives(slowest)
    gap = _in_collectives(typical) - least
    waiting = [rank for rank in timed if _in_collectives(rank) - least > gap / 2]
    if not waiting or gap * _cycle_s(typical) < _least_wait_s(typical):
        return None
    cost = round(_in_collectives(waiting[0]) - least, 4)
    if not (level := severity(cost)):
        return None
    slow = sorted(rank.rank for rank in timed[: len(timed) - len(waiting)])
    because = _own_finding(slowest, typical, gap)
    reason = _told_by(because) if because else _reason(slowest, typical, gap)
    notes = slowest.notes
    util = typical.standing.util_pct
    place = ", ".join(filter(None, (notes.host, notes.devices))) if len(slow) == 1 else ""
    one = len(waiting) == 1
    who = f"Rank {waiting[0].rank} waits" if one else f"{len(waiting):,} ranks wait"
    busy = ""
    if util is not None and util >= 100 * LIMITS.gpu_bound_util:
        busy = f", which {'its card counts' if one else 'their cards count'} as busy time"
    finding = Finding(
        code="straggler",
        cause=reason.cause,
        severity=level,
        message=f"{who} {duration(gap * _cycle_s(typical))} a step for {ranks(slow)}"
        f"{f' ({place})' if place else ''}{busy}. {reason.message}",
        advice=reason.advice,
        cost=cost,
        ranks=slow,
        **{name: getattr(because, name, None) for name in ("file", "line", "source", "layer")},
    )
    return Lag(finding, because, {rank.rank: _in_collectives(rank) - least for rank in waiting})


def communication(summaries: Sequence[Summary], missing: Sequence[int]) -> Finding | None:
    """Time in collectives that even the slowest rank has."""
    timed = _timed(summaries)
    if not timed or len(timed) < len(summaries):
        return None
    slowest = min(timed, key=lambda rank: rank.standing.held or 0)
    held = slowest.standing.held or 0
    cycle_s = _cycle_s(slowest)
    cost = round(held - _least_wait_s(slowest) / cycle_s, 4)
    if cost < LIMITS.communication_share:
        return None
    each = f"at least {duration(held * cycle_s)} a step in collectives"
    message = (
        f"Every rank spends {each}: in the exchange itself, or waiting for whichever rank is "
        "slowest in that step."
    )
    advice = (
        "Exchange less often, with a larger batch or gradient accumulation, or less, with bf16 "
        "gradients. If batches differ in length, group them by length. Between machines, check "
        "that NCCL uses the fast network (NCCL_DEBUG=INFO)."
    )
    if missing:
        message = (
            f"Each rank that is seen spends {each}: in the exchange itself, or waiting for "
            f"{ranks(missing)}, of which nothing is known."
        )
        advice = "To tell which, monitor every rank, and read rank 0's report or all the records."
    return Finding(
        code="communication-bound",
        message=message,
        advice=advice,
        cost=cost,
        severity="warning" if held * cycle_s >= LIMITS.least_exchange_s else "info",
        ranks=sorted(rank.rank for rank in timed),
    )


def _timed(summaries: Sequence[Summary]) -> list[Summary]:
    return [
        rank
        for rank in summaries
        if rank.standing.in_collectives is not None and rank.standing.steps > 0
    ]


def _in_collectives(rank: Summary) -> float:
    return rank.standing.in_collectives or 0


def _cycle_s(rank: Summary) -> float:
    return rank.standing.steady_s / rank.standing.steps


def _least_wait_s(rank: Summary) -> float:
    return LIMITS.least_wait_s if rank.standing.on_gpu else LIMITS.least_cpu_wait_s


def _told_by(finding: Finding) -> _Reason:
    title = f"{finding.code}/{finding.cause}" if finding.cause else finding.code
    return _Reason(finding.code, f"The cause is {title}: {finding.message}", finding.advice)


def _own_finding(slow: Summary, typical: Summary, gap: float) -> Finding | None:
    """The one that costs it most beyond what it costs a rank that waits."""
    theirs = {subject(finding): finding.cost or 0 for finding in typical.notes.findings}
    beyond = [
        ((finding.cost or 0) - theirs.get(subject(finding), 0), finding)
        for finding in slow.notes.findings
        if finding.code != "small-steps"  # it stands for idle time with no known cause
    ]
    if slow.standing.on_gpu is False and typical.standing.on_gpu:
        beyond = [(1, f) for f in slow.notes.findings if f.code == "gpu-not-used"] or beyond
    excess, finding = max(beyond, key=lambda pair: pair[0], default=(0, None))
    return finding if excess >= gap / 2 else None


def _reason(slow: Summary, typical: Summary, gap: float) -> _Reason:
    mine = slow.standing
    theirs = typical.standing
    excess = {k: share - theirs.lost.get(k, 0) for k, share in mine.lost.items() if k in _PHASES}
    kind = max(excess, key=lambda kind: excess[kind], default=None)
    if kind and excess[kind] >= gap / 2:
        doing, code, advice = _PHASES[kind]
        longer = duration(excess[kind] * _cycle_s(slow))
        return _Reason(code, f"It spends {longer} a step longer {doing}.", advice)
    if 1 - _cycle_s(slow) / _cycle_s(typical) >= gap / 2:
        message = "It has more batches, and the others wait while it works through them."
        return _Reason("uneven-inputs", message, "Give each rank the same number of batches.")
    own = [duration(_cycle_s(rank) * (1 - _in_collectives(rank))) for rank in (slow, typical)]
    message = f"Its own work takes {own[0]} a step, against {own[1]}"
    a = slow.notes
    b = typical.notes
    if a.card_name and b.card_name and a.card_name != b.card_name:
        message += f", on another kind of card: {a.card_name}, against {b.card_name}."
        return _Reason("gpu-work", message, "Use cards of one kind, or give it smaller batches.")
    if a.batch_size and b.batch_size and a.batch_size > b.batch_size:
        message += f", on batches of {a.batch_size}, against {b.batch_size}."
        return _Reason("uneven-inputs", message, "Give each rank batches of the same size.")
    if (mine.util_pct or 0) >= 100 * (1 - gap / 2):
        advice = (
            "Check whether its samples are larger or it runs code that the others skip. If not, "
            "try another card: this one may be slow."
        )
        return _Reason("gpu-work", f"{message}, and its GPU is busy with it.", advice)
    advice = "Check whether it runs code that the others skip, or has fewer CPU cores to itself."
    return _Reason(None, f"{message}.", advice)
