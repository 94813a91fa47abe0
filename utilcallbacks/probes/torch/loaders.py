"""What a DataLoader is set up to do. Nothing is drawn from it."""

from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

from ...records.base import Mode
from ...records.setup import Pipeline
from ..sites import Sources


def describe(mode: Mode, source: object, sources: Sources) -> Pipeline | None:
    """Of several loaders, the one with the fewest workers. None if there is no DataLoader."""
    loader = min(_loaders(source), key=lambda loader: loader.num_workers, default=None)
    if loader is None:
        return None
    dataset, iterable = _innermost(loader.dataset), isinstance(loader.dataset, IterableDataset)
    makers = (getattr(type(dataset), "__iter__" if iterable else "__getitem__", None),
              loader.collate_fn)  # fmt: skip
    return Pipeline(
        mode,
        "dataloader",
        batches=None if iterable else _length(loader),  # asking makes an iterable one warn later
        batch_size=loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
        workers=loader.num_workers,
        processes=loader.num_workers > 0,
        persistent=loader.persistent_workers,
        pinned=loader.pin_memory,
        iterable=iterable,
        on_gpu=_is_on_gpu(dataset),
        in_memory=type(dataset) is TensorDataset,
        site=next(filter(None, map(sources.definition, makers)), None),
    )


def _loaders(source: Any, depth: int = 0) -> list[Any]:
    if isinstance(source, DataLoader):
        return [source]
    if isinstance(source, dict):
        source = list(source.values())
    if depth > 3:
        return []
    if isinstance(source, list | tuple):  # a few are enough: it may be a long list of batches
        return [loader for part in source[:8] for loader in _loaders(part, depth + 1)]
    inner = getattr(source, "flattened", None) or getattr(source, "iterable", None)
    return [] if inner is None else _loaders(inner, depth + 1)  # a CombinedLoader, or tqdm


def _innermost(dataset: Any) -> Any:
    while isinstance(dataset, Subset | ConcatDataset):
        dataset = dataset.dataset if isinstance(dataset, Subset) else dataset.datasets[0]
    return dataset


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _is_on_gpu(dataset: Any) -> bool:
    values = [dataset, *getattr(dataset, "__dict__", {}).values()]
    values += [item for value in values if isinstance(value, tuple | list) for item in value[:4]]
    return any(isinstance(value, torch.Tensor) and value.device.type != "cpu" for value in values)
