"""The words and rows that the page, the notebook and the terminal all show."""

import time
from typing import NamedTuple

from ..outputs import text
from ..records.findings import Finding, RankReport
from ..records.units import duration, plural, ranks, size
from .figures import LABELS, figures, on_cpu, written
from .report import RunReport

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
_RANK_FIGURES = ("util_pct", "step_ms", "input_wait_pct", "mem_peak_mib")
_PARTS = {"epoch_start": "epoch start", "step": "training step", "transfer": "batch transfer"}
_MIN_SHARE = 0.005
_LAST_DATE_S = 32e9  # Windows cannot convert a later one


class TimeRow(NamedTuple):
    """Shares of the steady time, from 0 to 1."""

    part: str
    host: float
    gpu_wait: float | None


def summary(report: RunReport) -> str:
    """The verdict, as a sentence that stands alone."""
    return report.verdict.summary[:1].upper() + report.verdict.summary[1:]


def about(report: RunReport) -> list[str]:
    """What ran, on what, when and for how long."""
    run = report.run
    start = report.run.start
    cards = dict.fromkeys(
        (c.name or c.device.name or "GPU") + (f" ({size(c.capacity)})" if c.capacity else "")
        for c in run.cards
    )
    outside = start.adapter == "command"
    dated = 0 < start.started_at < _LAST_DATE_S
    parts = [
        "watched from outside" if outside else f"{start.adapter} on {start.engine}",
        *cards,
        plural(len(report.ranks), "rank") if report.ranks else "",
        "" if outside else plural(len(run.epochs), "epoch"),
        span(run.elapsed_s),
        time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(start.started_at)) if dated else "",
    ]
    return [part for part in parts if part]


def caveats(report: RunReport) -> list[str]:
    """What the records lack."""
    notes = []
    if report.outcome == "unfinished":
        notes.append("The run is still going, or was killed: this covers it as far as it got.")
    if missing := [rank.rank for rank in report.ranks if rank.missing]:
        notes.append(f"Nothing is known of {ranks(missing)}.")
    return notes


def headline(report: RunReport) -> list[tuple[str, str]]:
    """The figures, as labels and values. A run on the CPU has none of the GPU's to miss."""
    known = figures(report)
    always = ("step_ms",) if on_cpu(report.run) else ("step_ms", "util_pct", "mem_peak_mib")
    return [
        (label, written(name, getattr(known, name)))
        for name, (label, _) in LABELS.items()
        if getattr(known, name) is not None or name in always
    ]


def title(finding: Finding) -> str:
    return f"{finding.code}/{finding.cause}" if finding.cause else finding.code


def one_line(finding: Finding, gain: bool = True) -> str:
    """Its code, cause, place and cost."""
    parts = (finding.cause, text.where(finding), cost(finding, gain))
    return f"[{finding.code}] {', '.join(filter(None, parts))}".rstrip()


def cost(finding: Finding, gain: bool = True) -> str:
    """What it costs and what its fix gives back; empty where that is unknown or nothing."""
    share = finding.cost or 0
    if share < _MIN_SHARE:
        return ""
    faster = f"; up to {text.speed_up(share)} faster without it" if gain and share >= 0.05 else ""
    return f"about {share:.0%} of the run{faster}"


def time_rows(report: RunReport) -> list[TimeRow]:
    """The parts of the loop that took time, longest first."""
    split = report.time
    rows = [TimeRow(_PARTS.get(p, p), s, split.gpu_wait.get(p)) for p, s in split.host.items()]
    shown = [row for row in rows if max(row.host, row.gpu_wait or 0) >= _MIN_SHARE]
    return sorted(shown, key=lambda row: -row.host)


def time_apart(report: RunReport) -> str:
    """The steady time, and what is left out of it."""
    split = report.time
    parts = {"warm-up": split.warm_up_s, "compiling": split.compile_s, "tracing": split.traced_s}
    apart = ", ".join(f"{name} {span(seconds)}" for name, seconds in parts.items() if seconds > 0)
    return f"{span(split.steady_s)} of steady time{f'; left out: {apart}' if apart else ''}."


def rank_cells(rank: RankReport) -> list[str]:
    """A row under `RANK_COLUMNS`."""
    if rank.missing:
        return [str(rank.rank), "", "", "missing", *[""] * (len(RANK_COLUMNS) - 4)]
    values = [written(name, getattr(rank, name)) for name in _RANK_FIGURES]
    words = [word or "" for word in (rank.host, rank.devices, rank.outcome)]
    waits = share(None if rank.wait_pct is None else rank.wait_pct / 100)
    return [str(rank.rank), *words, *values, waits]


def span(seconds: float) -> str:
    """A length of time, up to that of a whole run."""
    if seconds >= 2 * 86400:
        return f"{seconds / 86400:.1f} days"
    return f"{seconds / 3600:.1f} h" if seconds >= 7200 else duration(seconds)


def share(value: float | None) -> str:
    """A share from 0 to 1, or n/a."""
    return "n/a" if value is None else f"{value:.0%}"
