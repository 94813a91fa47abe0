"""Tensors and ops on the CPU, copies to and from it, and the lines that wait for the GPU."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from ..analysis.run import SeenWork
from ..records.findings import Finding, Severity, at
from ..records.ops import HostWork
from ..records.placement import Placement, Stray
from ..records.thresholds import LIMITS
from . import ops_text

Price = Callable[[HostWork], float | None]
Merged = tuple[Finding, tuple[HostWork, ...]]

_MAX_STRAYS = 3  # more layers than this, of one kind, have one cause
# Of the work on one line, the first in this order is the cause and the rest are its symptoms.
_CAUSES_FIRST = (
    "cpu-tensor",
    "cpu-op",
    "round-trip",
    "host-transfer",
    "data-dependent-shape",
    "explicit",
    "scalar-read",
    "host-sync",
)


def op_findings(
    placement: Placement | None, work: Sequence[SeenWork], price: Price, on_gpu: bool
) -> list[Merged]:
    """Each finding, with the work merged into it. `price` gives a share of the run, if known."""
    if not on_gpu:
        callbacks = [seen for seen in work if seen.work.cause == "host-callback"]
        return [
            (_finding(group, "info", None, on_gpu=False), _works(group))
            for group in _by_cause(callbacks)
            if not _ignored(group[0].work, "cpu-op")
        ]
    found: list[Merged] = []
    rest = list(work)
    for strays in _stray_groups(placement):
        own = [seen for seen in rest if any(_follows(seen.work, stray) for stray in strays)]
        rest = [seen for seen in rest if not any(seen is other for other in own)]
        found += _of_strays(strays, _works(own), price)
    for recurs in (True, False):  # apart, so that a one-off hides nothing that each step does
        for group in _by_cause([seen for seen in rest if seen.recurs == recurs]):
            first = group[0]
            cost = _cost(_works(group), price)
            severity = _severity(first, cost)
            if severity and not _ignored(first.work, first.work.code):
                found.append((_finding(group, severity, cost), _works(group)))
    return found


def _severity(seen: SeenWork, cost: float | None) -> Severity | None:
    """None for work that is not worth a finding."""
    work = seen.work
    share = cost or 0.0
    costly = share >= LIMITS.warn_cost
    if not seen.recurs:
        return "info" if costly else None
    if work.cause == "offload":
        return "info"
    if costly:
        return "warning"
    if work.library:
        return None
    small = 0 < work.elements <= LIMITS.small_change_elements and not work.from_gpu
    if work.code == "host-sync" or (small and share < LIMITS.small_change_cost):
        return "info"
    return "warning"


def _finding(
    group: list[SeenWork], severity: Severity, cost: float | None, on_gpu: bool = True
) -> Finding:
    work = _together(_works(group))
    message, advice = ops_text.of_work(work, ops_text.when(group[0]), on_gpu)
    return Finding(
        code=work.code,
        cause=work.cause,
        severity=severity,
        message=message,
        advice=advice,
        layer=work.layer,
        op=work.op,
        cost=cost,
        **at(work.site),
    )


def _together(works: Sequence[HostWork]) -> HostWork:
    """The cause. Constants that one line uploads, such as a mean and a deviation, are all named."""
    first = works[0]
    if first.cause != "repeated-upload":
        return first
    uploads = [work for work in works if work.cause == first.cause]
    names = dict.fromkeys(filter(None, (work.holder or work.detail for work in uploads)))
    return replace(first, holder=" and ".join(names), up_bytes=sum(w.up_bytes for w in uploads))


def _by_cause(work: Sequence[SeenWork]) -> list[list[SeenWork]]:
    """Group the work of one line, with the cause first."""
    groups: list[list[SeenWork]] = []
    by_line: dict[tuple[str, int], list[SeenWork]] = {}
    for seen in sorted(work, key=lambda seen: _rank(seen.work)):
        site = seen.work.site
        group = by_line.get((site.file, site.line)) if site else None
        if group is None or _apart(group[0].work, seen.work):
            groups.append(group := [])
        group.append(seen)
        if not seen.work.library:
            for line in filter(None, (site, *seen.work.related)):
                by_line.setdefault((line.file, line.line), group)
    return groups


def _apart(cause: HostWork, other: HostWork) -> bool:
    # A library's work has the line that calls the library, whatever else that line does.
    if other.library:
        return True
    uploads = cause.cause == other.cause == "repeated-upload"
    return bool(other.holder and other.holder != cause.holder and not uploads)


def _rank(work: HostWork) -> tuple[int, int]:
    order = min(n for n, name in enumerate(_CAUSES_FIRST) if name in (work.code, work.cause))
    return order, -work.elements


def _stray_groups(placement: Placement | None) -> list[list[Stray]]:
    kinds: dict[str, list[Stray]] = defaultdict(list)
    for stray in placement.strays if placement else ():
        kinds["offload" if stray.offloaded else stray.kind].append(stray)
    groups: list[list[Stray]] = []
    for kind, strays in sorted(kinds.items(), key=lambda item: item[0] == "offload"):
        together = kind == "offload" or len(strays) > _MAX_STRAYS
        groups += [strays] if together else [[stray] for stray in strays]
    return groups


def _follows(work: HostWork, stray: Stray) -> bool:
    """Whether `work` is there only because the stray tensors are on the CPU."""
    if stray.offloaded and work.cause in ("offload", "weight", "buffer", "optimizer-state"):
        return True  # it comes last, and sharding renames the layers
    if "optimizer-state" in (work.cause, stray.kind):
        return work.cause == stray.kind
    if work.holder:
        return _within(work.holder, stray.layer)
    moves = work.code != "host-sync" and work.cause not in ("host-callback", "no-gpu-kernel")
    return moves and stray.kind == "weight" and _within(work.layer or "", stray.layer)


def _within(path: str, layer: str) -> bool:
    return bool(layer and re.match(rf"{re.escape(layer)}($|[./\[])", path))


def _of_strays(strays: list[Stray], works: tuple[HostWork, ...], price: Price) -> list[Merged]:
    first = strays[0]
    code = "cpu-op" if first.offloaded else "cpu-tensor"
    if any(_ignored(work, code) for work in works):
        return []
    named = next((work for work in works if work.site), None)
    message, advice = ops_text.of_strays(strays, works)
    finding = Finding(
        code=code,
        cause="offload" if first.offloaded else first.kind,
        severity="info" if first.offloaded else "warning",
        message=message,
        advice=advice,
        layer=None if first.offloaded and len(strays) > 1 else first.layer or None,
        op=named.op if named else None,
        cost=_cost(works, price),
        **at(named.site if named else None),
    )
    return [(finding, works)]


def _cost(works: Iterable[HostWork], price: Price) -> float | None:
    """The lines' costs, added up. Work on one line is priced by the same time, so counts once."""
    by_line: dict[object, float] = {}
    for work in works:
        if (cost := price(work)) is not None:
            line = (work.site.file, work.site.line) if work.site else work.key
            by_line[line] = max(cost, by_line.get(line, 0.0))
    return min(sum(by_line.values()), 1.0) if by_line else None


def _ignored(work: HostWork, code: str) -> bool:
    sites = filter(None, (work.site, *work.related))
    return any(code in site.ignored or "*" in site.ignored for site in sites)


def _works(group: Iterable[SeenWork]) -> tuple[HostWork, ...]:
    return tuple(seen.work for seen in group)
