"""Say what each flow of a step is: CPU work, a transfer, a wait, or nothing."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ....records.ops import HostWork
from ....records.thresholds import LIMITS
from .events import Event
from .flow import Flow
from .flows import flows
from .kinds import FILLS, HEAVY, HYBRID

_REGISTERED = ("weight", "buffer", "optimizer-state")
_MODULES = ("module", "outsider")
_NUMPY_CALL = re.compile(r"\b(?:np|numpy)\.\w+\(")
_FEW_NUMBERS = 4  # with no copy, this is arithmetic on settings, such as mixup's Beta


class Upload(NamedTuple):
    """An upload that is a fault only if it sends the same data in each step."""

    work: HostWork
    mark: int
    lasting: bool  # the whole of something that outlives the step


class Classified(NamedTuple):
    """One step's work on the host."""

    work: list[HostWork]
    uploads: list[Upload]
    cpu_ops: int


def classify(events: Sequence[Event]) -> Classified:
    """Name the step's host work. What is on the CPU by design gives nothing."""
    work: list[HostWork] = []
    uploads: list[Upload] = []
    cpu_ops = 0
    offloads = any(event.caller.role == "offload" and event.kind == "upload" for event in events)
    for flow in map(Flow, flows(events)):
        if flow.needed_on_host:
            continue
        if found := _offload(flow) or _tensor(flow) or _op(flow) or _transfer(flow):
            work.append(found)
            on_purpose = found.cause == "offload" or (offloads and found.cause in _REGISTERED)
            trivial = found.library and found.elements <= LIMITS.small_change_elements
            cpu_ops += 0 if on_purpose or trivial else len(flow.compute)
        elif upload := _upload(flow):
            uploads.append(upload)
        else:
            work += filter(None, (_wait(event, flow) for event in flow.events))
    return Classified(merge(work), uploads, cpu_ops)


def merge(work: Iterable[HostWork]) -> list[HostWork]:
    """One piece for each key, and for each line that many layers run with their own attribute."""

    def line(piece: HostWork) -> object:
        if piece.site is None or piece.cause in _REGISTERED:
            return piece.key
        attribute = re.split(r"[./]", piece.holder or "")[-1]
        return piece.code, piece.cause, piece.site.file, piece.site.line, attribute

    return _merged(_merged(work, line), lambda piece: piece.key)


def _merged(work: Iterable[HostWork], key: Callable[[HostWork], object]) -> list[HostWork]:
    merged: dict[object, HostWork] = {}
    for piece in sorted(work, key=lambda piece: piece.library is not None):
        first = merged.setdefault(key(piece), piece)
        if first is piece or first.library != piece.library:
            continue
        lines = dict.fromkeys((*first.related, piece.site, *piece.related))
        times = [part.seconds for part in (first, piece) if part.seconds is not None]
        merged[key(piece)] = replace(
            first,
            related=tuple(site for site in lines if site and site != first.site),
            count=first.count + piece.count,
            elements=max(first.elements, piece.elements),
            down_bytes=first.down_bytes + piece.down_bytes,
            up_bytes=first.up_bytes + piece.up_bytes,
            from_gpu=first.from_gpu or piece.from_gpu,
            seconds=sum(times) if times else None,
        )
    return list(merged.values())


def _offload(flow: Flow) -> HostWork | None:
    copies = [event for event in flow.copies if event.caller.role == "offload"]
    if not copies or flow.elements <= LIMITS.small_change_elements:
        return None
    # Every saved tensor and shard has a line of its own, but there is one setting behind them.
    return replace(flow.work("cpu-op", "offload", copies[0]), site=None, related=(), layer=None)


def _tensor(flow: Flow) -> HostWork | None:
    """Work that follows from where a tensor or a module is kept."""
    if not flow.compute and not flow.copies:
        return None
    holder = flow.holder(*_REGISTERED)
    asked = flow.asked or [event for event in flow.events if event.caller.site] or flow.events
    if holder is None:
        holder = flow.holder("metric-state", *_MODULES) or flow.attribute_computed_with
        asked = flow.asked or [event for event in flow.uploads if event.caller.role == "user"]
        if holder is None or not asked:
            return None
    cause = "unregistered" if holder.kind in (*_MODULES, "attribute") else holder.kind
    named = _named(flow, asked)
    work = flow.work("cpu-tensor", cause, named)
    return replace(
        work,
        op=work.op if named.kind == "cpu" else None,
        layer=holder.name,
        holder=holder.name,
        library=None if holder.kind in _REGISTERED else work.library,
        detail=holder.kind if holder.kind in _MODULES else None,
    )


def _op(flow: Flow) -> HostWork | None:
    if not flow.compute or not flow.asked or (flow.elements <= _FEW_NUMBERS and not flow.copies):
        return None
    named = _named(flow, flow.asked)
    cause = "cpu-inputs"
    if any(event.caller.pinned for event in flow.compute):
        cause = "pinned"
    elif flow.downloads and (stuck := next((e for e in flow.compute if e.no_kernel), None)):
        cause = "no-gpu-kernel"
        named = stuck
    work = flow.work("cpu-op", cause, named)
    return replace(work, detail=flow.origin) if cause == "cpu-inputs" else work


def _transfer(flow: Flow) -> HostWork | None:
    if flow.elements <= 1 or not flow.downloads or not flow.asked:
        return None
    if not flow.uploads:
        return flow.work("host-transfer", "download", flow.asked[0])
    return replace(flow.work("host-transfer", "round-trip", flow.asked[0]), detail=flow.origin)


def _upload(flow: Flow) -> Upload | None:
    first = next((e for e in flow.uploads if e.caller.role in ("user", "library")), None)
    if first is None or first.content is None or flow.elements <= 1 or flow.is_batch:
        return None
    content = first.content
    holder = flow.holder("attribute")
    own = all(event.caller.role == "user" for event in flow.events)
    shown = content.name or (first.caller.site and _NUMPY_CALL.search(first.caller.site.text))
    if not holder and not (own and (shown or not first.caller.through_keras)):
        return None
    if content.mark is None:
        return None
    sent = Flow([event for event in flow.events if event.forward is None])
    work = sent.work("host-transfer", "repeated-upload", first)
    if holder:
        whole = all(o.bytes >= holder.bytes for o in flow.operands if o.holder == holder)
        return Upload(replace(work, holder=holder.name), content.mark, whole)
    # A local variable's name means nothing beyond its function, so the line stays the key.
    named = replace(work, holder=content.name) if content.lasting else work
    return Upload(replace(named, detail=content.name), content.mark, content.lasting)


def _wait(event: Event, flow: Flow) -> HostWork | None:
    caller = event.caller
    if caller.role not in ("user", "library") or event.wait in (None, "kernel"):
        return None
    if event.forward is not None:  # its forward op has the same line and the same fix
        return None
    if event.wait == "upload" and (flow.elements > 1 or flow.is_batch or caller.through_keras):
        return None
    if event.kind == "gpu" and event.op in HYBRID:
        work = flow.work("cpu-op", "hybrid-kernel", event)
        return replace(work, elements=event.inputs[0].elements, from_gpu=True, seconds=None)
    cause = None if event.wait == "upload" else event.wait
    work = Flow([event]).work("host-sync", cause, event)
    return replace(work, from_gpu=cause is not None, seconds=None)


def _named(flow: Flow, asked: Sequence[Event]) -> Event:
    """The op to name. It must be the same in each step, so times play no part."""
    compute = [event for event in flow.compute if event.forward is None]
    role = asked[0].caller.role
    compute = [event for event in compute if event.caller.role == role] or compute
    if not compute:
        return asked[0]
    if asked[0].caller.site:  # an op whose own line is not known is named where the flow begins
        placed = [event for event in compute if event.caller.site]
        compute = placed or [event._replace(caller=asked[0].caller) for event in compute]
    if not flow.downloads and not flow.holder("attribute", *_MODULES, *_REGISTERED):
        # Data that starts on the CPU is fixed where it starts.
        compute = [event for event in compute if event.caller.site == compute[0].caller.site]
    return min(compute, key=lambda event: (not HEAVY.search(event.op), event.op in FILLS))
