"""The lines of the log."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath

from ..analysis.run import Run
from ..records.findings import Finding, Verdict
from ..records.units import GIB, MIB, amount, duration, percent, ranks, size

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_SPEED_UP = 20


def plain(text: str) -> str:
    """Escapes control characters and undecodable bytes, so users' names and source stay text."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def first_line(run: Run) -> str:
    """The line that says where training is about to run."""
    start = run.start
    line = _where_it_trains(run)
    return f"rank {start.rank} of {start.world_size:,}: {line}" if start.world_size > 1 else line


def _where_it_trains(run: Run) -> str:
    placement = run.placement
    if placement is None:
        return "the model's weights could not be read"
    weights = f"{amount(placement.weights)} weights"
    if not run.on_gpu:
        return f"training on the CPU, with {weights}"
    gpus = [(gpu.device.label, gpu.name or gpu.device.name, gpu.capacity) for gpu in run.gpus] or [
        (label, None, None) for label in placement.devices
    ]
    labels = ", ".join(label for label, _, _ in gpus) or "the GPU"
    kinds = dict.fromkeys(
        ", ".join(filter(None, (name, size(capacity) if capacity else "")))
        for _, name, capacity in gpus
    )
    about = "; ".join(filter(None, kinds))
    share = percent(placement.on_gpu_pct or 0)
    return plain(
        f"training on {labels}{f' ({about})' if about else ''}; {share} of {weights} are there"
    )


def metrics_line(
    title: str,
    metrics: Mapping[str, float | None],
    run: Run,
    input_hidden: bool = False,
    util_note: str = "",
) -> str:
    """An epoch's line, or an interim one. A missing figure reads n/a, never 0."""
    util = metrics.get("gpu/util_pct")
    step_ms = metrics.get("gpu/step_ms")
    waiting = metrics.get("gpu/input_wait_pct")
    parts = [title]
    if run.on_gpu:
        idle = metrics.get("gpu/idle_pct") or 0
        spiky = f", idle {idle:.0f}% of the time" if idle >= 20 and (util or 0) >= 5 else ""
        parts.append("GPU n/a" if util is None else f"GPU {util:.0f}%{util_note}{spiky}")
        parts.append(_memory(metrics, run.capacity))
        shares = {name: metrics.get(f"gpu/{name}_on_gpu_pct") for name in ("weights", "ops")}
        known = [f"{name} {percent(pct)}" for name, pct in shares.items() if pct is not None]
        parts.append(f"on GPU: {', '.join(known) or 'n/a'}")
    elif run.placement:
        parts.append("on the CPU")
    timing = [] if step_ms is None else [f"{duration(step_ms / 1e3)}/step"]
    if waiting is not None:
        hidden = " (overlapped)" if input_hidden and waiting >= 10 else ""
        timing.append(f"input {waiting:.0f}%{hidden}")
    return " | ".join(filter(None, [*parts, ", ".join(timing)]))


def _memory(metrics: Mapping[str, float | None], capacity: int | None) -> str:
    peak = metrics.get("gpu/mem_peak_mib")
    reserved = metrics.get("gpu/mem_reserved_mib")
    device = metrics.get("gpu/mem_device_mib")
    amounts = [
        f"{size(v * MIB)} {name}"
        for v, name in ((peak, "in use"), (reserved, "reserved"))
        if v is not None
    ]
    if device is not None:
        of = f" of {capacity / GIB:.1f} GiB" if capacity else ""
        amounts.append(f"card {size(device * MIB)}{of}")
    return f"memory {', '.join(amounts) or 'n/a'}"


def where(finding: Finding) -> str:
    """The finding's line, layer and ranks, as far as it has them."""
    line = f"{PureWindowsPath(finding.file).name}:{finding.line}" if finding.file else ""
    layer = f"({finding.layer})" if finding.layer and line else finding.layer or ""
    place = " ".join(filter(None, (line, layer)))
    return " on ".join(filter(None, (place, ranks(finding.ranks) if finding.ranks else "")))


def warning(finding: Finding) -> str:
    """A warning's lines: what happens and what it costs, the line of source, and the fix."""
    place = where(finding)
    cost = finding.cost or 0
    costs = f" Costs about {cost:.0%} of the run." if cost >= 0.005 else ""
    lines = [f"WARNING [{finding.code}] {place + ': ' if place else ''}{finding.message}{costs}"]
    lines += [f"      {finding.source}"] if finding.source else []
    lines += [f"    {finding.advice}"] if finding.advice else []
    return "\n".join(map(plain, lines))


def clause(finding: Finding) -> str:
    """An info finding, to go on the end of another line."""
    place = where(finding)
    cost = finding.cost or 0
    costs = f" (about {cost:.0%} of the run)" if cost >= 0.005 else ""
    return plain(
        f"[{finding.code}] {place + ': ' if place else ''}{finding.message.rstrip('.')}{costs}"
    )


def speed_up(cost: float) -> str:
    """How many times faster a run is without this cost."""
    factor = 1 / max(1 - cost, 1 / _MAX_SPEED_UP)
    return f"{factor:.1f}x" if factor < _MAX_SPEED_UP else f"{_MAX_SPEED_UP}x or more"


def verdict_lines(
    verdict: Verdict, findings: Sequence[Finding], clauses: Sequence[str] = ()
) -> str:
    """The summary, then the warnings in order with the speed-up to expect."""
    lines = [" | ".join([plain(f"verdict: {verdict.summary}"), *clauses])]
    for rank, finding in enumerate((f for f in findings if f.severity == "warning"), 1):
        about = ", ".join(filter(None, (finding.cause, where(finding))))
        line = f"    {rank}. [{finding.code}] {about}".rstrip()
        if (finding.cost or 0) >= 0.05:
            cost = finding.cost or 0
            line += (
                f"{',' if about else ''} about {cost:.0%}; up to {speed_up(cost)} faster without it"
            )
        lines.append(plain(line))
    return "\n".join(lines)
