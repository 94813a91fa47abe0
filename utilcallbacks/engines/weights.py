"""Adds up a model's tensors into its `Placement`, in the same way for every engine."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from ..records.placement import Held, LayerBytes, Placement, Stray, TensorKind

Path = tuple[str, ...]

_MAX_LAYERS = 100  # keeps a record's line small, whatever the model
_OTHERS = ("(others)",)


class TensorEntry(NamedTuple):
    """One tensor of a model or its optimizer. A tied weight is listed once."""

    path: Path  # of its layer, below the model; a model's own tensor has its own name
    kind: TensorKind
    device: str | None  # the accelerator's label; None on the CPU
    bytes: int  # that this rank stores
    elements: int  # that the whole of it stands for
    float64: bool = False
    offloaded: bool = False
    copies: float = 1  # how many times its bytes this process's GPUs hold between them
    share: float = 1  # of its elements that this rank has
    computes_on: str | None = None  # the accelerator that it is brought to for each use
    on_disk: bool = False
    by_device_map: bool = False  # Accelerate's device map left it off the GPU
    paged: bool = False  # in managed memory, outside the framework's allocator


def summarize(
    tensors: Iterable[TensorEntry],
    gradient_bytes: int,
    separator: str = ".",
    history_bytes: int = 0,
) -> Placement | None:
    """Add the tensors up. Return None if the model has no weights yet."""
    entries = list(tensors)
    model = [tensor for tensor in entries if tensor.kind in ("weight", "buffer")]
    total = sum(tensor.bytes for tensor in model)
    if not total:
        return None
    on_gpu = sum(tensor.bytes for tensor in model if tensor.device)
    devices = {device for tensor in model if (device := tensor.device or tensor.computes_on)}
    weights = [tensor for tensor in model if tensor.kind == "weight"]
    is_sharded = any(tensor.share < 1 for tensor in weights)
    state = [tensor for tensor in entries if tensor.kind == "optimizer-state" and not tensor.paged]
    return Placement(
        gpu_bytes=on_gpu,
        cpu_bytes=total - on_gpu,
        weights=sum(tensor.elements for tensor in weights),
        shard_weights=round(sum(t.elements * t.share for t in weights)) if is_sharded else None,
        optimizer_gpu_bytes=sum(tensor.bytes for tensor in state if tensor.device),
        devices=tuple(sorted(devices)),
        strays=_strays(entries, model, separator),
        layers=_bytes_by_layer(model, separator),
        float64_bytes=sum(tensor.bytes for tensor in model if tensor.float64),
        held=Held(
            weight_bytes=held_bytes(model),
            gradient_bytes=gradient_bytes,
            optimizer_bytes=held_bytes(state),
            paged_bytes=held_bytes(tensor for tensor in entries if tensor.paged),
            history_bytes=history_bytes,
        ),
    )


def held_bytes(tensors: Iterable[TensorEntry]) -> int:
    """The GPU memory that these tensors take, over all devices."""
    return round(sum(tensor.bytes * tensor.copies for tensor in tensors if tensor.device))


def _strays(
    entries: list[TensorEntry], model: list[TensorEntry], separator: str
) -> tuple[Stray, ...]:
    """Group the tensors that are off the GPU by why they are, and list the largest first."""
    # A scalar, such as Adam's step counter, belongs on the CPU.
    off_gpu = [t for t in entries if not t.device and t.elements > (t.kind == "optimizer-state")]
    if not off_gpu:
        return ()
    uses_gpu = any(t.device or t.computes_on or t.offloaded for t in model)
    forgotten = [t for t in off_gpu if uses_gpu and not (t.offloaded or t.by_device_map)]
    strays = [
        *_forgotten(forgotten, model, separator),
        *_left_by_device_map([t for t in off_gpu if t.by_device_map], model, separator),
        *_offloaded([t for t in off_gpu if uses_gpu and t.offloaded], separator),
    ]
    return tuple(_largest_first(strays))


def _forgotten(on_cpu: list[TensorEntry], model: list[TensorEntry], separator: str) -> list[Stray]:
    """Group them by kind, under the outermost layer that has nothing for the GPU."""
    outermost = _outermost_without(t for t in model if t.device or t.offloaded or t.by_device_map)
    cpu_modules = {outermost(tensor.path) for tensor in on_cpu if tensor.kind == "weight"}
    groups: dict[tuple[TensorKind, Path], list[TensorEntry]] = defaultdict(list)
    for tensor in on_cpu:
        path = outermost(tensor.path)
        if path in cpu_modules:  # its buffers and optimizer state only follow its weights
            if tensor.kind in ("weight", "buffer"):
                groups["weight", path].append(tensor)
        elif tensor.kind == "optimizer-state":
            groups[tensor.kind, ()].append(tensor)
        elif tensor.elements > 1 or tensor.kind == "metric-state":
            groups[tensor.kind, path].append(tensor)
    strays = [
        _stray(kind, separator.join(path or max(group, key=lambda t: t.bytes).path), group)
        for (kind, path), group in groups.items()
    ]
    return _largest_first(strays)[:_MAX_LAYERS]


def _left_by_device_map(
    left: list[TensorEntry], model: list[TensorEntry], separator: str
) -> Iterator[Stray]:
    """Group them under the outermost layer whose weights are all on the CPU, or all on disk."""
    for on_disk in (False, True):
        outermost = _outermost_without(
            t
            for t in model
            if t.kind == "weight" and not (t.by_device_map and t.on_disk == on_disk)
        )
        groups: dict[Path, list[TensorEntry]] = defaultdict(list)
        for tensor in (t for t in left if t.on_disk == on_disk):
            path = outermost(tensor.path)
            groups[path if path in groups or len(groups) < _MAX_LAYERS else _OTHERS].append(tensor)
        yield from (_stray("weight", separator.join(path), group) for path, group in groups.items())


def _offloaded(offloaded: list[TensorEntry], separator: str) -> Iterator[Stray]:
    """Group them by kind and place alone, as one setting is behind them."""
    groups: dict[tuple[TensorKind, bool], list[TensorEntry]] = defaultdict(list)
    for tensor in offloaded:
        groups[tensor.kind, tensor.on_disk].append(tensor)
    for (kind, _), group in groups.items():
        levels = zip(*(tensor.path for tensor in group), strict=False)
        shared = (names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
        yield _stray(kind, separator.join(shared), group)


def _outermost_without(tensors: Iterable[TensorEntry]) -> Callable[[Path], Path]:
    """Return a function from a layer to the outermost one around it that has none of these."""
    taken = {t.path[:n] for t in tensors for n in range(1, len(t.path) + 1)}
    return lambda path: next((path[:n] for n in range(1, len(path)) if path[:n] not in taken), path)


def _stray(kind: TensorKind, layer: str, group: list[TensorEntry]) -> Stray:
    return Stray(
        kind=kind,
        layer=layer,
        bytes=sum(tensor.bytes for tensor in group),
        tensors=len(group),
        offloaded=group[0].offloaded,
        by_device_map=group[0].by_device_map,
        on_disk=group[0].on_disk,
    )


def _largest_first(strays: list[Stray]) -> list[Stray]:
    return sorted(strays, key=lambda stray: -stray.bytes)


def _bytes_by_layer(model: list[TensorEntry], separator: str) -> tuple[LayerBytes, ...]:
    """Sum the bytes by layer, at the greatest depth that still gives a short list."""
    depth = 1
    deepest = max(len(tensor.path) for tensor in model)
    while depth < deepest and len({tensor.path[: depth + 1] for tensor in model}) <= _MAX_LAYERS:
        depth += 1
    sums: dict[Path, list[int]] = {}  # bytes on the GPU, and on the CPU
    for tensor in model:
        path = tensor.path[:depth]
        if path not in sums and len(sums) >= _MAX_LAYERS:
            path = _OTHERS
        sums.setdefault(path, [0, 0])[tensor.device is None] += tensor.bytes
    return tuple(LayerBytes(separator.join(path), *pair) for path, pair in sums.items())
