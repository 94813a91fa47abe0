"""A whole run in a few numbers: what heads a report, and what two runs are compared by."""

from collections import deque
from collections.abc import Callable
from statistics import fmean

import msgspec

from ..analysis.idle_time import IdleTimeModel
from ..analysis.run import Run
from ..analysis.totals import highest
from ..records.units import MIB, duration, percent, size
from .report import RunReport


class Figures(msgspec.Struct, frozen=True):
    """None is a figure that was not measured. Times and utilization leave warm-up out."""

    step_ms: float | None  # of a job, its slowest rank's
    wall_step_ms: float | None  # with each step's share of validation, checkpoints and the like
    samples_per_s: float | None
    util_pct: float | None  # of a job, the mean of its ranks
    input_wait_pct: float | None
    mem_peak_mib: float | None  # of a job, its fullest rank's
    mem_reserved_mib: float | None
    mem_device_mib: float | None
    weights_on_gpu_pct: float | None
    ops_on_gpu_pct: float | None


def milliseconds(ms: float) -> str:
    """With a digit more than the log gives, so that a change of a few percent shows."""
    if 10 <= ms < 100:
        return f"{ms:.1f} ms"
    return f"{ms:.2f} ms" if ms < 10 else duration(ms / 1e3) if ms < 1e3 else f"{ms / 1e3:,.2f} s"


def mebibytes(mib: float) -> str:
    return size(mib * MIB)


# Each field of `Figures`: its name for a reader, and how its value is written.
LABELS: dict[str, tuple[str, Callable[[float], str]]] = {
    "step_ms": ("Step time", milliseconds),
    "wall_step_ms": ("Wall time a step", milliseconds),
    "samples_per_s": ("Samples a second", lambda rate: f"{rate:,.{0 if rate >= 100 else 1}f}"),
    "util_pct": ("GPU busy", "{:.0f}%".format),
    "input_wait_pct": ("Host waiting for input", "{:.0f}%".format),
    "mem_peak_mib": ("Peak memory in use", mebibytes),
    "mem_reserved_mib": ("Memory reserved", mebibytes),
    "mem_device_mib": ("Memory, whole card", mebibytes),
    "weights_on_gpu_pct": ("Weights on GPU", percent),
    "ops_on_gpu_pct": ("Ops on GPU", percent),
}


def written(name: str, value: float | None) -> str:
    """A figure with its unit. A missing one reads n/a, never 0."""
    return "n/a" if value is None else LABELS[name][1](value)


def figures(report: RunReport) -> Figures:
    run = report.run
    ranks = report.ranks
    steady = run.steady
    trace = run.traces.get("train")
    wall_s = (
        IdleTimeModel(run).wall_s / steady.steps
        if steady.steps > 0 and steady.seconds > 0
        else None
    )
    samples = samples_a_step(run)
    utils = [rank.util_pct for rank in ranks if rank.util_pct is not None]
    waited = steady.host_s("input", "epoch-start")
    waiting = min(100 * waited / steady.seconds, 100) if wall_s and steady.input_seen else None
    return Figures(
        step_ms=highest(*(rank.step_ms for rank in ranks)) or _step_ms(run),
        wall_step_ms=1e3 * wall_s if wall_s else None,
        samples_per_s=samples / wall_s if samples and wall_s else None,
        util_pct=fmean(utils) if utils else None if on_cpu(run) else run.util_pct,
        input_wait_pct=highest(waiting, *(rank.input_wait_pct for rank in ranks)),
        mem_peak_mib=highest(_mib(run.peak_bytes), *(rank.mem_peak_mib for rank in ranks)),
        mem_reserved_mib=_mib(run.reserved_bytes),
        mem_device_mib=_mib(run.device_bytes),
        weights_on_gpu_pct=run.placement.on_gpu_pct if run.placement else None,
        ops_on_gpu_pct=trace.on_gpu_pct if trace else None,
    )


def on_cpu(run: Run) -> bool:
    """Whether it is known not to have used a GPU, so that a card's readings are not its own."""
    return run.placement is not None and not run.on_gpu


def samples_a_step(run: Run) -> int | None:
    """Over all ranks, taking each to have a batch of its own."""
    pipeline = run.pipelines.get("train")
    return pipeline.batch_size * run.start.world_size if pipeline and pipeline.batch_size else None


def _step_ms(run: Run) -> float | None:
    """A run that ended within its warm-up has only what its last epoch logged."""
    if run.steady.step_s:
        return 1e3 * run.steady.step_s
    last = deque(run.epochs, maxlen=1)
    return last[0].metrics.get("gpu/step_ms") if last else None


def _mib(count: int | None) -> float | None:
    return None if count is None else count / MIB
