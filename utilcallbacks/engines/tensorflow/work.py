"""From the host's ops to one piece of work for each cause and line."""

import functools
import re
from collections import defaultdict
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from ...records.base import Site
from ...records.ops import HostWork
from ...records.placement import Stray
from ...runtime.sites import Sources
from . import scopes
from .ops import Frame, HostOp, is_host_duty, is_plumbing, missing_kernel

# Parts of Keras that are the user's choice of model, and parts whose ops are Keras's own affair.
_CHOSEN = re.compile(r"keras[/\\].*\b(layers|losses)[/\\.]")
_MACHINERY = re.compile(r"keras[/\\].*\b(metrics|optimizers?|trainers?|engine)[/\\.]")
_CHECKS_AND_LOGS = re.compile(
    r"[/\\]tensorboard[/\\]|[/\\](check_ops|summary_ops_v2|logging_ops|seed_generator)\.py$"
)
_HEAVY = re.compile(r"MatMul|Conv|Einsum")


class _Explained(NamedTuple):
    op: HostOp
    cause: str | None
    detail: str | None
    site: Site | None
    block: Site | None = None  # the `with` line that pins it
    holder: Stray | None = None
    library: str | None = None


class Explainer:
    """Says why each op of one step is on the host."""

    def __init__(self, sources: Sources, strays: tuple[Stray, ...], scope: Site | None) -> None:
        """`scope` is the user's call of `fit`, if that is inside a `tf.device` for the CPU."""
        self._sources = sources
        self._strays = strays
        self._scope = scope
        # Each searches source files, and the many ops of one line have the same frames.
        self._pinning_block = functools.cache(partial(scopes.pinning_block, sources=sources))
        self._pinning_package = functools.cache(partial(scopes.pinning_package, sources=sources))

    def work(self, ops: list[HostOp]) -> tuple[int, tuple[HostWork, ...]]:
        """How many of the ops count as compute, and the work that they make up."""
        text = {(op.layer, self._own_frame(op)) for op in ops if op.on_text}
        explained = [self._explain(op) for op in ops if not self._by_design(op, text)]
        held = {e.block: e.holder for e in explained if e.block and e.holder}
        groups: dict[object, list[_Explained]] = defaultdict(list)
        leaders = _Leaders()
        # Ops that speak for themselves come first, and those that only follow them join in.
        for item in sorted(explained, key=_follows):
            if item.cause == "pinned" and item.block in held:
                item = item._replace(cause=None, holder=held[item.block])
            key = _group(item, leaders)
            if key not in groups:
                leaders.add(key, item)
            groups[key].append(item)
        work = []
        count = 0
        for group in groups.values():
            count += sum(_counts(item.op) for item in group)
            if group[0].holder or any(_counts(item.op) for item in group):
                work.append(_merge(group))
            elif reads := [item for item in group if _uploads_variable(item)]:
                upload = replace(_merge(reads), code="host-transfer", cause="repeated-upload")
                work.append(replace(upload, detail="A variable on the CPU"))
        return count, tuple(work)

    def transfers(self, reads: list[HostOp]) -> tuple[HostWork, ...]:
        """The user's lines that turn GPU tensors into NumPy, in an eager step."""
        lines: dict[Frame, list[_Explained]] = defaultdict(list)
        for op in reads:
            if (own := self._own_frame(op)) and not self._by_design(op, set()):
                lines[own].append(_Explained(op, None, None, self._sources.site(*own)))
        works = [_merge(group) for group in lines.values()]
        return tuple(
            replace(work, code="host-transfer", cause="round-trip" if work.up_bytes else "download")
            for work in works
        )

    def _by_design(self, op: HostOp, text: set[tuple[str | None, Frame | None]]) -> bool:
        if op.callback:
            return False
        if op.on_text or is_host_duty(op.type):
            return True
        if any(_CHECKS_AND_LOGS.search(file) for file, _, _ in op.frames):
            return True
        own = self._own_frame(op)
        if (op.layer or own) and (op.layer, own) in text:
            return True  # the rest of what a text layer, or that line, does
        if own and op.pinned:
            return op.is_bookkeeping(open_sizes=False)
        return op.is_bookkeeping(open_sizes=not own) or (not op.values and not op.frames)

    def _own_frame(self, op: HostOp) -> Frame | None:
        """The user's line, if it asks for the op itself and not through a part of Keras."""
        for frame in reversed(op.frames):
            if self._sources.library(frame[0]) is None:
                return frame
            if _CHOSEN.search(frame[0]) or _MACHINERY.search(frame[0]):
                break
        return None

    def _explain(self, op: HostOp) -> _Explained:
        users = [frame for frame in op.frames if self._sources.library(frame[0]) is None]
        site = self._sources.site(*users[-1]) if users else None
        chosen = op.layer or self._own_frame(op) or any(_CHOSEN.search(f[0]) for f in op.frames)
        library = None if chosen else "keras"
        if op.callback:
            return _Explained(op, "host-callback", None, site, None, None, library)
        missing = None if is_plumbing(op.type) else missing_kernel(op)
        block = self._pinning_block(tuple(users)) if op.pinned else None
        if missing is not None and not (op.on_variable and self._strays):
            return _Explained(op, "no-gpu-kernel", missing or None, site, None, None, library)
        for stray in self._strays:
            if stray.kind == "weight" and f"{op.layer}/".startswith(f"{stray.layer}/"):
                return _Explained(op, None, None, site, block, stray, library)
        if block:
            return _Explained(op, "pinned", None, site, block, None, None)
        if self._scope:
            return _Explained(op, "pinned", None, self._scope, self._scope, None, None)
        if self._strays and (op.on_variable or not is_plumbing(op.type)):
            # Nothing else keeps it there: it reads or updates a variable that is on the CPU.
            return _Explained(op, None, None, site, None, self._holder(op), library)
        if op.pinned:
            pinner = self._pinning_package(tuple(op.frames))
            return _Explained(op, "pinned", None, site, None, None, pinner)
        return _Explained(op, None, None, site, None, None, library)

    def _holder(self, op: HostOp) -> Stray:
        """The stray that best fits an op: by layer, by who asks for it, then by size."""
        files = " ".join(file for file, _, _ in op.frames)
        kinds = ("weight", "optimizer-state") if "optimizer" in files else ("weight", "buffer")
        wanted = ("metric-state",) if "metrics" in files else kinds

        def fit(stray: Stray) -> tuple[bool, bool, int]:
            return (f"{op.layer}/".startswith(f"{stray.layer}/"), stray.kind in wanted, stray.bytes)

        return max(self._strays, key=fit)


def _counts(op: HostOp) -> bool:
    return not is_plumbing(op.type)


def _uploads_variable(item: _Explained) -> bool:
    """Whether it reads a variable that is not among the model's, such as a global, for the GPU."""
    op = item.op
    movable = not any(value.dtype == "int32" for value in op.values)
    return op.type == "ReadVariableOp" and op.up_bytes > 0 and movable


def _follows(item: _Explained) -> bool:
    """Whether it may be on the CPU only because a neighbour is, as a gradient or a view may."""
    return item.op.backward or is_plumbing(item.op.type) or item.cause is None


class _Leaders:
    """The groups that an op may join, each by its first op, without a search through them all."""

    def __init__(self) -> None:
        self._by_layer: dict[str | None, list[tuple[int, object, _Explained]]] = defaultdict(list)
        # Of groups that differ in their layer only, a nameless op joins the earliest.
        self._by_kind: dict[object, tuple[int, object, _Explained]] = {}
        self._count = 0

    def add(self, key: object, first: _Explained) -> None:
        if not first.holder:
            self._count += 1
            entry = self._count, key, first
            self._by_layer[first.op.layer].append(entry)
            self._by_kind.setdefault((first.site, first.cause, first.op.type), entry)

    def near(self, item: _Explained) -> list[tuple[object, _Explained]]:
        """Those of its layer, in order. An eager gradient has none, and goes by its cause."""
        entries = list(self._by_layer.get(item.op.layer, ()))
        if item.op.backward and not item.op.layer:
            entries += (entry for entry in self._by_kind.values() if entry[2].cause == item.cause)
        return [(key, first) for _, key, first in sorted(entries, key=lambda entry: entry[0])]


def _group(item: _Explained, leaders: _Leaders) -> object:
    if item.holder:
        return item.holder
    if item.block:
        return item.block
    if _follows(item):
        fits = [
            (first.site == item.site, first.cause == item.cause, first.op.type in item.op.type, key)
            for key, first in leaders.near(item)
            if item.cause in (None, "pinned") or item.cause == first.cause
        ]
        if fits:
            return max(fits, key=lambda fit: fit[:3])[3]
    line = (item.site.file, item.site.line) if item.site else item.op.layer
    return (item.cause, line)


def _merge(group: list[_Explained]) -> HostWork:
    def weight(item: _Explained) -> tuple[object, ...]:
        op = item.op
        in_layer = bool(item.holder and op.layer)
        heavy = bool(_HEAVY.search(op.type))
        return (in_layer, _counts(op), not op.backward, item.cause is not None, heavy, op.elements)

    main = max(group, key=weight)
    others = dict.fromkeys([main.block, *(item.site for item in group if _counts(item.op))])
    holder = main.holder.layer if main.holder else None
    state = main.holder is not None and main.holder.kind == "optimizer-state"
    layers = {item.op.layer for item in group if item.op.layer or not _follows(item)}
    return HostWork(
        "cpu-tensor" if state else "cpu-op",
        "optimizer-state" if state else main.cause,
        op=main.op.callback or main.op.type,
        site=main.site,
        related=tuple(other for other in others if other and other.line and other != main.site),
        layer=holder or _shared(layers),
        holder=holder,
        library=main.library,
        elements=max(item.op.elements for item in group),
        down_bytes=sum(item.op.down_bytes for item in group),
        up_bytes=sum(item.op.up_bytes for item in group),
        from_gpu=any(item.op.from_gpu for item in group),
        detail=main.detail,
    )


def _shared(layers: set[str | None]) -> str | None:
    """The innermost layer that holds all of these."""
    paths = [layer.split("/") if layer else [] for layer in layers]
    shared = []
    for names in zip(*paths, strict=False):
        if len(set(names)) > 1:
            break
        shared.append(names[0])
    return "/".join(shared) or None
