"""Which CPU tensors share memory, and what kept them before the step: the batch or the model."""

import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from ... import keras_model
from ...sites import FRAMEWORKS
from . import private
from .events import Holder, HolderKind
from .frames import attributes_of
from .layers import Layer, Layers

_MOST_ITEMS = 1024  # of one container: a model may keep a whole data set in a list
_DEPTH = 3

_Item = tuple[Any, HolderKind, str]  # a value, and the kind and name of its holder


def is_array(value: object) -> bool:
    """Whether it is a NumPy array."""
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def leaves(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """What nested lists, tuples and dicts hold. Nothing that could be consumed is iterated."""
    if isinstance(value, dict):
        value = dict.values(value)
    elif not isinstance(value, list | tuple | set):
        yield value
        return
    for item in itertools.islice(value, _MOST_ITEMS if depth else 0):
        yield from leaves(item, depth - 1)


def batch_parts(batch: object) -> list[Any]:
    """The tensors and arrays of a batch, which may be a dataclass or a library's own type."""
    parts, others = [], list(leaves(batch))
    for _ in range(_DEPTH):
        parts += [part for part in others if _is_data(part)]
        objects = [part for part in others[:_MOST_ITEMS] if not _is_data(part)]
        others = [inner for part in objects for inner in leaves(attributes_of(part))]
    return parts


def _is_data(value: object) -> bool:
    return isinstance(value, torch.Tensor) or is_array(value)


class _Kept:
    """Host data by its address."""

    def __init__(self, items: Iterable[_Item]) -> None:
        self._storages: dict[int, tuple[Callable[[], bool], Holder]] = {}
        self._arrays: list[tuple[range, weakref.ref[Any], Holder]] = []
        self.add(items)

    def add(self, items: Iterable[_Item]) -> None:
        """Data that is here already keeps its holder."""
        for value, kind, name in items:
            if is_array(value):
                start = value.__array_interface__["data"][0]
                span = range(start, start + value.nbytes)
                self._arrays.append((span, weakref.ref(value), Holder(kind, name, value.nbytes)))
            elif isinstance(value, torch.Tensor) and value.is_cpu:
                storage = private.storage_of(value)
                if storage is not None and storage.data_ptr() not in self._storages:
                    holder = Holder(kind, name, value.numel() * value.element_size())
                    self._storages[storage.data_ptr()] = private.watch_storage(storage), holder

    def at(self, address: int) -> Holder | None:
        if address in self._storages and not self._storages[address][0]():
            return self._storages[address][1]
        arrays = self._arrays
        return next((h for span, ref, h in arrays if address in span and ref() is not None), None)


class Memories:
    """Numbers each piece of CPU memory in one step, and keeps none of it alive."""

    def __init__(self, batch: Sequence[Any], layers: Layers, optimizers: Sequence[Any]) -> None:
        self._batch = _Kept((part, "batch", "") for part in batch)
        self._layers, self._optimizers = layers, optimizers
        self._numbers = itertools.count(1)
        self._adopted: set[int] = set()
        self._known: dict[int, tuple[Callable[[], bool], int, Holder | None]] = {}

    def of(self, tensor: Any, search: bool, loaded: bool = False) -> tuple[int, Holder | None]:
        """Its memory's number and holder. `search` says that it may be older than the step."""
        storage = private.storage_of(tensor)
        address = id(tensor) if storage is None else storage.data_ptr()
        if loaded or address not in self._known or self._known[address][0]():
            holder = Holder("batch") if loaded else self._batch.at(address)
            if holder is None and search:
                holder = self._model.at(address)
                # A lone number, such as a scale or a step counter, is at home on the CPU.
                if holder and tensor.numel() <= 1 and holder.kind not in ("metric-state", "module"):
                    holder = None
            gone = _watch(tensor) if storage is None else private.watch_storage(storage)
            self._known[address] = gone, next(self._numbers), holder
        return self._known[address][1:]

    def is_unclaimed(self, tensor: Any) -> bool:
        """Whether it is older than the step, and neither the batch nor the model holds it."""
        storage = private.storage_of(tensor)
        if storage is None:
            return False
        address = storage.data_ptr()
        if address in self._known and not self._known[address][0]():
            return False
        return self._batch.at(address) is None and self._model.at(address) is None

    def adopt(self, outsider: Layer | None) -> None:
        """Know the tensors of a module that the model does not hold."""
        if outsider is not None and id(outsider.module) not in self._adopted:
            self._adopted.add(id(outsider.module))
            self._model.add(_inside(outsider.module, "outsider", outsider.path))

    @cached_property
    def _model(self) -> _Kept:
        layers = list(self._layers.by_id.values())
        return _Kept(
            itertools.chain(
                (item for layer in reversed(layers) for item in _registered(layer)),
                (item for layer in layers for item in _plain(layer, self._layers.by_id)),
                (
                    (value, "optimizer-state", "optimizer")
                    for optimizer in self._optimizers
                    for state in getattr(optimizer, "state", {}).values()
                    for value in leaves(state)
                ),
            )
        )


def _watch(tensor: Any) -> Callable[[], bool]:
    ref = weakref.ref(tensor)
    return lambda: ref() is None


def _registered(layer: Layer) -> Iterator[_Item]:
    module = layer.module
    if layer.keras:
        for variable in module.weights:
            yield keras_model.stored_value(variable), "weight", layer.path or variable.name
        return
    for name, weight in module.named_parameters(recurse=False):
        yield weight, "weight", layer.path or name
    for name, buffer in module.named_buffers(recurse=False):
        yield buffer, "buffer", layer.path or name
    if _is_metric(module):
        yield from ((state, "metric-state", layer.path) for state in leaves(vars(module)))


def _plain(layer: Layer, known: Mapping[int, Layer]) -> Iterator[_Item]:
    """What `.to()` does not reach. A list or a dict has one name, as it has one fix."""
    attributes = vars(layer.module)
    for name in sorted(attributes, key=lambda name: name.startswith("_")):
        if name in ("_modules", "_parameters", "_buffers"):
            continue
        path, held = layer.below(name), attributes[name]
        yield from _unregistered(held, path, known)
        if _is_helper(held):
            for inner, value in attributes_of(held).items():
                yield from _unregistered(value, f"{path}.{inner}", known)


def _unregistered(held: Any, path: str, known: Mapping[int, Layer]) -> Iterator[_Item]:
    for value in leaves(held):
        if _is_data(value):
            yield value, "attribute", path
        elif isinstance(value, torch.nn.Module) and id(value) not in known:
            yield from _inside(value, "module", path)


def _inside(outer: Any, kind: HolderKind, path: str) -> Iterator[_Item]:
    for module in outer.modules():
        parts = leaves(vars(module))
        yield from ((part, "metric-state" if _is_metric(module) else kind, path) for part in parts)


def _is_helper(value: object) -> bool:
    """An object such as a noise schedule. A data set's tensors belong on the host."""
    package = type(value).__module__.partition(".")[0]
    if package in FRAMEWORKS or package == "builtins":
        return False
    known = isinstance(value, torch.nn.Module | torch.optim.Optimizer)
    return not known and not hasattr(type(value), "__len__")


def _is_metric(module: Any) -> bool:
    return isinstance(module, getattr(sys.modules.get("torchmetrics"), "Metric", ()))
