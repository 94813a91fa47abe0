"""The lines of the log. `layout.wrap` fits them to the terminal."""

from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath

from ..analysis.idle_places import UNEXPLAINED
from ..analysis.memory import MemorySplit
from ..analysis.run import Run
from ..records.findings import Finding, IdleShare, Verdict, cost_share
from ..records.units import MIB, amount, duration, not_counted, percent, ranks, size
from .layout import plain
from .memory import memory_line

_MAX_SPEED_UP = 20
# The verdict says where the GPU idled from this share on, in this many entries of at least 1%.
_MIN_IDLE_SHARE = 0.145  # which reads 15%
_MAX_IDLE_ENTRIES = 5
_MIN_ENTRY_SHARE = 0.01
_DOING = {
    "fit": "training",
    "validate": "validating",
    "test": "testing",
    "evaluate": "evaluating",
    "predict": "predicting",
}


def first_line(run: Run) -> str:
    """The line that says where the model is about to run."""
    start = run.start
    line = _where_it_runs(run)
    return f"rank {start.rank} of {start.world_size:,}: {line}" if start.world_size > 1 else line


def _where_it_runs(run: Run) -> str:
    placement = run.placement
    if placement is None:
        return "the model's weights could not be read"
    doing = _DOING[run.start.task]
    weights = f"{amount(placement.weights)} weights"
    shard = None if placement.shard_weights is None else amount(placement.shard_weights)
    if not run.on_gpu:
        own = f", of which this rank has {shard}" if shard else ""
        return f"{doing} on the CPU, with {weights}{own}"
    gpus = [(gpu.device.label, gpu.name or gpu.device.name, gpu.capacity) for gpu in run.gpus] or [
        (label, None, None) for label in placement.devices
    ]
    labels = ", ".join(label for label, _, _ in gpus) or "the GPU"
    kinds = dict.fromkeys(
        ", ".join(filter(None, (name, size(capacity) if capacity else "")))
        for _, name, capacity in gpus
    )
    about = "; ".join(filter(None, kinds))
    pct = placement.on_gpu_pct or 0
    if shard:
        share = "all" if pct == 100 else percent(pct)
        there = f"{weights}, sharded: {share} of this rank's {shard} are there"
    else:
        there = f"all {weights} there" if pct == 100 else f"{percent(pct)} of {weights} there"
    if any(stray.offloaded and stray.kind == "weight" for stray in placement.strays):
        there += " between uses"
    return plain(f"{doing} on {labels}{f' ({about})' if about else ''}, with {there}")


def metrics_line(
    title: str,
    metrics: Mapping[str, float | None],
    run: Run,
    *,
    input_hidden: bool = False,
    peak_is_lower_bound: bool = False,
    ops_not_counted: str | None = None,
    util_note: str = "",
) -> str:
    """An epoch's line, or an interim one. A missing figure reads n/a, never 0."""
    step_ms = metrics.get("gpu/step_ms")
    waiting = metrics.get("gpu/input_wait_pct")
    parts = [title]
    if run.on_gpu:
        parts.append(_utilization(metrics, util_note))
        parts.append(_peak(metrics.get("gpu/mem_peak_mib"), run.capacity, peak_is_lower_bound))
        parts.append(_placement(metrics, ops_not_counted))
    elif run.placement:
        parts.append("on the CPU")
    timing = [] if step_ms is None else [f"{duration(step_ms / 1e3)}/step"]
    if waiting is not None:
        hidden = " (overlapped)" if input_hidden and waiting >= 10 else ""
        timing.append(f"input {waiting:.0f}%{hidden}")
    return " | ".join(filter(None, [*parts, ", ".join(timing)]))


def _utilization(metrics: Mapping[str, float | None], note: str) -> str:
    if (util := metrics.get("gpu/util_pct")) is not None:
        idle = metrics.get("gpu/idle_pct") or 0
        spiky = f", idle {idle:.0f}% of the time" if idle >= 20 and util >= 5 else ""
        return f"GPU {util:.0f}%{note}{spiky}"
    estimate = metrics.get("gpu/util_estimate_pct")
    return "GPU n/a" if estimate is None else f"GPU {estimate:.0f}% (estimate){note}"


def _peak(peak_mib: float | None, capacity: int | None, is_lower_bound: bool) -> str:
    if peak_mib is None:
        return "peak n/a"
    peak = size(peak_mib * MIB)
    if capacity:
        unit = size(capacity).partition(" ")[2]
        peak = f"{peak.removesuffix(f' {unit}')} of {size(capacity)}"
    return f"peak at least {peak}" if is_lower_bound else f"peak {peak}"


def _placement(metrics: Mapping[str, float | None], ops_not_counted: str | None) -> str:
    known = []
    if (weights := metrics.get("gpu/weights_on_gpu_pct")) is not None:
        known.append(f"weights {percent(weights)}")
    if (ops := metrics.get("gpu/ops_on_gpu_pct")) is not None:
        known.append(f"ops {percent(ops)}{not_counted(ops_not_counted)}")
    return f"on GPU: {', '.join(known) or 'n/a'}"


def where(finding: Finding) -> str:
    """The finding's line, layer and ranks, as far as it has them."""
    line = f"{PureWindowsPath(finding.file).name}:{finding.line}" if finding.file else ""
    layer = f"({finding.layer})" if finding.layer and line else finding.layer or ""
    place = " ".join(filter(None, (line, layer)))
    return " on ".join(filter(None, (place, ranks(finding.ranks) if finding.ranks else "")))


def finding_lines(finding: Finding) -> str:
    """What happens and what it costs. A warning also has the line of source, and the fix."""
    place = where(finding)
    costs = f" Costs {cost_share(finding)}." if (finding.cost or 0) > 0.005 else ""
    line = f"[{finding.code}] {place + ': ' if place else ''}{finding.message}{costs}"
    if finding.severity != "warning":
        return plain(line)
    lines = [f"WARNING {line}"]
    lines += [f"      {finding.source}"] if finding.source else []
    lines += [f"    {finding.advice}"] if finding.advice else []
    return "\n".join(map(plain, lines))


def speed_up(cost: float) -> str:
    """How many times faster a run is without this cost."""
    factor = 1 / max(1 - cost, 1 / _MAX_SPEED_UP)
    return f"{factor:.1f}x" if factor < _MAX_SPEED_UP else f"{_MAX_SPEED_UP}x or more"


def idle_line(idle: Sequence[IdleShare]) -> str:
    """The ledger's largest entries, and what is unexplained. Empty if the GPU seldom idled."""
    whole = sum(entry.share for entry in idle)
    if whole < _MIN_IDLE_SHARE:
        return ""
    shown = [
        f"{entry.where} {entry.share:.0%}"
        for rank, entry in enumerate(idle)
        if rank < _MAX_IDLE_ENTRIES or entry.where == UNEXPLAINED
        if entry.share >= _MIN_ENTRY_SHARE
    ]
    return f"idle {whole:.0%}: {', '.join(shown)}"


def verdict_lines(
    verdict: Verdict,
    findings: Sequence[Finding],
    idle: Sequence[IdleShare],
    memory: MemorySplit,
    notes: Sequence[str] = (),
) -> str:
    """The summary, idle time, memory and notes, then the warnings with the speed-up to expect."""
    lines = [f"verdict: {verdict.summary}"]
    lines += [f"    {line}" for line in (idle_line(idle), memory_line(memory), *notes) if line]
    for rank, finding in enumerate((f for f in findings if f.severity == "warning"), 1):
        about = ", ".join(filter(None, (finding.cause, where(finding))))
        line = f"    {rank}. [{finding.code}] {about}".rstrip()
        if (cost := finding.cost or 0) >= 0.05:
            more = " or more" if finding.cost_is_lower_bound else ""
            line += f"{',' if about else ''} about {cost:.0%}{more}; "
            line += f"about {speed_up(cost)} faster without it"
        lines.append(line)
    return "\n".join(map(plain, lines))
