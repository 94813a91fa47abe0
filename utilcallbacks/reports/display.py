"""The text and table rows that the HTML page, the notebook and the terminal all show."""

import time
from functools import partial
from typing import NamedTuple

from ..outputs import text
from ..outputs.memory import memory_parts
from ..records.findings import Finding, RankReport, cost_share
from ..records.gpus import Gpu
from ..records.units import duration, plural, ranks, size
from .results import RunResults
from .run_metrics import (
    FORMATS,
    KEY_METRICS,
    format_metric,
    ran_on_cpu,
    run_metrics,
    util_is_estimate,
)

RANK_COLUMNS = (
    "Rank",
    "Host",
    "Devices",
    "Outcome",
    "GPU busy",
    "Step time",
    "Input",
    "Peak memory",
    "Waits for others",
)
MEMORY_TITLE = "GPU memory at the steady peak"
TIME_COLUMNS = ("Part of the loop", "Time", "GPU idle")
IDLE_COLUMNS = ("The GPU idled in", "Finding", "Of the whole run")
_MAX_IDLE_ROWS = 12
_RANK_METRICS = ("util_pct", "step_ms", "input_wait_pct", "mem_peak_mib")
_PART_LABELS = {"epoch_start": "epoch start", "step": "training step", "transfer": "batch transfer"}
_MIN_SHARE = 0.005  # a smaller one would read 0%
_MIN_COST_FOR_SPEED_UP = 0.05
_MAX_TIMESTAMP_S = 32e9  # Windows cannot convert a later one


class TimeRow(NamedTuple):
    """One part of the loop, with its shares of the steady time from 0 to 1."""

    part: str
    host: float
    gpu_wait: float | None


def summary(report: RunResults) -> str:
    """Return the verdict as a sentence that stands alone."""
    return report.verdict.summary[:1].upper() + report.verdict.summary[1:]


def about(report: RunResults) -> list[str]:
    """Return phrases that say what ran, on what, when and for how long."""
    run = report.run
    start = run.start
    gpus = dict.fromkeys(map(_describe_gpu, run.gpus))
    outside = run.framework.watched_from_outside
    passes = plural(len(run.epochs), "epoch") if start.task == "fit" else start.task
    dated = 0 < start.started_at < _MAX_TIMESTAMP_S
    parts = [
        start.name or "",
        "watched from outside" if outside else f"{start.adapter} on {start.engine}",
        *gpus,
        plural(len(report.ranks), "rank") if report.ranks else "",
        "" if outside else passes,
        long_duration(run.elapsed_s),
        time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(start.started_at)) if dated else "",
    ]
    return [part for part in parts if part]


def _describe_gpu(gpu: Gpu) -> str:
    name = gpu.name or gpu.device.name or "GPU"
    return f"{name} ({size(gpu.capacity)})" if gpu.capacity else name


def caveats(report: RunResults) -> list[str]:
    """Return a sentence for each thing that the records lack."""
    notes = []
    if report.outcome == "unfinished":
        notes.append("The run is still going, or was killed: this covers it as far as it got.")
    if missing := [rank.rank for rank in report.ranks if rank.missing]:
        notes.append(f"Nothing is known of {ranks(missing)}.")
    return notes


def headline(report: RunResults) -> list[tuple[str, str]]:
    """Return the run's metrics as labels and values.

    A run on the CPU is not shown as missing the metrics of a GPU.
    """
    known = run_metrics(report)
    always = ("step_ms",) if ran_on_cpu(report.run) else KEY_METRICS
    marked = partial(
        format_metric,
        peak_is_lower_bound=report.peak_is_lower_bound,
        ops_not_counted=report.ops_not_counted,
        util_is_estimate=util_is_estimate(report),
    )
    rows = [
        (label, marked(name, getattr(known, name)))
        for name, (label, _) in FORMATS.items()
        if getattr(known, name) is not None or name in always
    ]
    if ram := report.run.ram.peak_bytes:
        rows.append((f"Host RAM{of_rank(report)}", size(ram)))
    return rows


def memory_rows(report: RunResults) -> list[tuple[str, str]]:
    """Return the known parts of the GPU's memory at the steady peak, as labels and values."""
    return [(name.capitalize(), value) for name, value in memory_parts(report.memory)]


def of_rank(report: RunResults) -> str:
    """Return the words to add to a figure that covers only one rank of a job."""
    return f" of rank {report.run.start.rank}" if report.ranks else ""


def title(finding: Finding) -> str:
    """Return a finding's code and cause, as in "cpu-op/cpu-inputs"."""
    return f"{finding.code}/{finding.cause}" if finding.cause else finding.code


def one_line(finding: Finding, *, speed_up: bool = True) -> str:
    """Return a finding's code, cause, place and cost in one line."""
    parts = (finding.cause, text.where(finding), cost(finding, speed_up=speed_up))
    return f"[{finding.code}] {', '.join(filter(None, parts))}".rstrip()


def cost(finding: Finding, *, speed_up: bool = True) -> str:
    """Return what a finding costs and what its fix gives back, or "" if that is unknown or tiny."""
    fraction = finding.cost or 0
    if fraction < _MIN_SHARE:
        return ""
    words = cost_share(finding)
    if speed_up and fraction >= _MIN_COST_FOR_SPEED_UP:
        words += f"; about {text.speed_up(fraction)} faster without it"
    return words


def time_rows(report: RunResults) -> list[TimeRow]:
    """Return the parts of the loop that took time, longest first."""
    split = report.time
    rows = [
        TimeRow(_PART_LABELS.get(part, part), host, split.gpu_wait.get(part))
        for part, host in split.host.items()
    ]
    shown = [row for row in rows if max(row.host, row.gpu_wait or 0) >= _MIN_SHARE]
    return sorted(shown, key=lambda row: -row.host)


def time_cells(row: TimeRow) -> list[str]:
    """Return a table row for `TIME_COLUMNS`."""
    return [row.part, share(row.host), share(row.gpu_wait)]


def idle_rows(report: RunResults) -> list[list[str]]:
    """Return the ledger's largest entries, as table rows for `IDLE_COLUMNS`."""
    entries = (entry for entry in report.idle[:_MAX_IDLE_ROWS] if entry.share >= _MIN_SHARE)
    return [[entry.where, entry.code or "", share(entry.share)] for entry in entries]


def steady_time(report: RunResults) -> str:
    """Return the length of the steady time, and what is left out of it."""
    split = report.time
    parts = {"warm-up": split.warm_up_s, "compiling": split.compile_s, "tracing": split.traced_s}
    apart = ", ".join(
        f"{name} {long_duration(seconds)}" for name, seconds in parts.items() if seconds > 0
    )
    steady = f"{long_duration(split.steady_s)} of steady time"
    return f"{steady}; left out: {apart}." if apart else f"{steady}."


def rank_cells(rank: RankReport) -> list[str]:
    """Return a table row for `RANK_COLUMNS`."""
    if rank.missing:
        return [str(rank.rank), "", "", "missing", *[""] * (len(RANK_COLUMNS) - 4)]
    marked = partial(
        format_metric,
        peak_is_lower_bound=rank.peak_is_lower_bound,
        util_is_estimate=rank.util_is_estimate,
    )
    values = [marked(name, getattr(rank, name)) for name in _RANK_METRICS]
    words = [word or "" for word in (rank.host, rank.devices, rank.outcome)]
    waits = share(None if rank.wait_pct is None else rank.wait_pct / 100)
    return [str(rank.rank), *words, *values, waits]


def long_duration(seconds: float) -> str:
    """Format a length of time, which may be as long as days."""
    if seconds >= 2 * 86400:
        return f"{seconds / 86400:.1f} days"
    return f"{seconds / 3600:.1f} h" if seconds >= 7200 else duration(seconds)


def share(value: float | None) -> str:
    """Format a share from 0 to 1 as a percentage, or as n/a."""
    return "n/a" if value is None else f"{value:.0%}"
