"""Splits the steady time by part of the loop, for the report."""

import msgspec

from ..records.timing import PhaseTime
from .idle_time import IdleTimeModel
from .run import Run

PARTS = (
    "input",
    "transfer",
    "step",
    "validation",
    "checkpoint",
    "logging",
    "callbacks",
    "epoch_start",
    "other",
)
_NAMES = {"callback": "callbacks", "epoch-start": "epoch_start"}


class TimeSplit(msgspec.Struct, frozen=True):
    """Where a run's time went, on the host and while the GPU waited.

    Shares are of `steady_s`, from 0 to 1, and are empty for a run with no steady time.
    """

    steady_s: float
    warm_up_s: float
    compile_s: float
    traced_s: float  # what tracing added to the traced steps
    host: dict[str, float]  # where the training thread was
    gpu_wait: dict[str, float | None]  # where it was while the GPU had nothing to do
    light_s: float = 0  # of `steady_s`, in light mode: its split is extrapolated from the rest


def time_split(run: Run) -> TimeSplit:
    """The split of this run's time so far."""
    steady = run.steady
    timing = IdleTimeModel(run)
    host = dict.fromkeys(PARTS, 0.0)
    wait = dict.fromkeys(PARTS, 0.0)
    for phase in steady.phases.values():
        host[_part(phase)] += phase.seconds
    for phase in timing.phases:
        wait[_part(phase)] += phase.wait_s
    for sample in timing.sampled if steady.queue_seen else ():
        if (sample.stack.phase, sample.stack.mode) == ("step", "validation"):
            wait["validation"] += sample.idle_s
    total = sum(host.values())
    waited = sum(wait.values())
    gpu_wait: dict[str, float | None] = dict.fromkeys(PARTS)
    if total and timing.idle_share is not None:
        idle = timing.idle_share * total
        wait["step"] = max(idle - waited, 0)
        scale = min(idle / waited, 1) if waited else 1
        gpu_wait = {part: round(s * scale / total, 4) for part, s in wait.items()}
    both = (run.warm_up, steady)
    return TimeSplit(
        steady_s=round(steady.seconds, 3),
        warm_up_s=round(run.warm_up.seconds, 3),
        compile_s=round(
            sum(c.seconds or 0 for totals in both for c in totals.compiles.values()), 3
        ),
        traced_s=round(sum(totals.traced_s for totals in both), 3),
        host={part: round(s / total, 4) for part, s in host.items()} if total else {},
        gpu_wait=gpu_wait if total else {},
        light_s=round(steady.light_s, 3),
    )


def _part(phase: PhaseTime) -> str:
    """The one of `PARTS` that a phase counts towards."""
    if phase.mode == "validation" and phase.kind in ("step", "input", "transfer", "loop"):
        return "validation"
    name = _NAMES.get(phase.kind, phase.kind)
    return name if name in PARTS else "other"
