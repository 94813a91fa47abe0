"""Adds up a model's tensors into its `Placement`, in the same way for every engine."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..records.placement import Held, LayerBytes, Placement, Stray, TensorKind

_MAX_LAYERS = 100  # keeps a record's line small, whatever the model


class TensorEntry(NamedTuple):
    """One tensor of a model or its optimizer. A tied weight is listed once."""

    path: tuple[str, ...]  # of its layer, below the model; a model's own tensor has its own name
    kind: TensorKind
    device: str | None  # the accelerator's label; None on the CPU
    bytes: int
    elements: int
    float64: bool = False
    offloaded: bool = False
    copies: float = 1  # how many times its bytes this process's GPUs hold between them


def summarize(
    tensors: Iterable[TensorEntry], gradient_bytes: int, separator: str = "."
) -> Placement | None:
    """Add the tensors up. Return None if the model has no weights yet."""
    entries = list(tensors)
    model = [tensor for tensor in entries if tensor.kind in ("weight", "buffer")]
    total = sum(tensor.bytes for tensor in model)
    if not total:
        return None
    on_gpu = sum(tensor.bytes for tensor in model if tensor.device)
    uses_gpu = on_gpu or any(tensor.offloaded for tensor in model)
    return Placement(
        gpu_bytes=on_gpu,
        cpu_bytes=total - on_gpu,
        weights=sum(tensor.elements for tensor in model if tensor.kind == "weight"),
        optimizer_gpu_bytes=sum(
            t.bytes for t in entries if t.kind == "optimizer-state" and t.device
        ),
        devices=tuple(sorted({tensor.device for tensor in model if tensor.device})),
        strays=_strays(entries, model, separator) if uses_gpu else (),
        layers=_bytes_by_layer(model, separator),
        float64_bytes=sum(tensor.bytes for tensor in model if tensor.float64),
        held=Held(
            weight_bytes=held_bytes(model),
            gradient_bytes=gradient_bytes,
            optimizer_bytes=held_bytes(t for t in entries if t.kind == "optimizer-state"),
        ),
    )


def held_bytes(tensors: Iterable[TensorEntry]) -> int:
    """The GPU memory that these tensors take, over all devices."""
    return round(sum(tensor.bytes * tensor.copies for tensor in tensors if tensor.device))


def _strays(
    entries: list[TensorEntry], model: list[TensorEntry], separator: str
) -> tuple[Stray, ...]:
    """Group the CPU tensors by kind, under the outermost layer that has nothing on the GPU."""
    # A scalar, such as Adam's step counter, belongs on the CPU.
    on_cpu = [t for t in entries if not t.device and t.elements > (t.kind == "optimizer-state")]
    if not on_cpu:
        return ()
    with_gpu = {t.path[:n] for t in model if t.device for n in range(1, len(t.path) + 1)}

    def outermost(path: tuple[str, ...]) -> tuple[str, ...]:
        return next((path[:n] for n in range(1, len(path)) if path[:n] not in with_gpu), path)

    cpu_modules = {outermost(tensor.path) for tensor in on_cpu if tensor.kind == "weight"}
    groups: dict[tuple[TensorKind, tuple[str, ...]], list[TensorEntry]] = defaultdict(list)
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
        Stray(
            kind=kind,
            layer=separator.join(path or max(group, key=lambda tensor: tensor.bytes).path),
            bytes=sum(tensor.bytes for tensor in group),
            tensors=len(group),
            offloaded=all(tensor.offloaded for tensor in group),
        )
        for (kind, path), group in groups.items()
    ]
    return tuple(sorted(strays, key=lambda stray: -stray.bytes)[:_MAX_LAYERS])


def _bytes_by_layer(model: list[TensorEntry], separator: str) -> tuple[LayerBytes, ...]:
    """Sum the bytes by layer, at the greatest depth that still gives a short list."""
    depth = 1
    deepest = max(len(tensor.path) for tensor in model)
    while depth < deepest and len({tensor.path[: depth + 1] for tensor in model}) <= _MAX_LAYERS:
        depth += 1
    sums: dict[tuple[str, ...], list[int]] = {}  # bytes on the GPU, and on the CPU
    for tensor in model:
        path = tensor.path[:depth]
        if path not in sums and len(sums) >= _MAX_LAYERS:
            path = ("(others)",)
        sums.setdefault(path, [0, 0])[tensor.device is None] += tensor.bytes
    return tuple(LayerBytes(separator.join(path), *pair) for path, pair in sums.items())
