"""What a Keras model and its data say about themselves, the same on every backend.

Nothing is imported from Keras or a backend, so that Keras 2 and Keras 3 objects both fit. The few
private attributes of Keras that are read are in the last section, each with a fallback.
"""

import contextlib
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

import msgspec

from ..records.base import Mode
from ..records.placement import Placement, TensorKind
from ..records.setup import Pipeline, SlowSetting
from .patches import Wrapper
from .sites import Sources
from .weights import Held, summarize

SEPARATOR = "/"
Path = tuple[str, ...]

# The recurrent layers that each backend hands to cuDNN.
_CUDNN_LAYERS = {"tensorflow": {"LSTM", "GRU"}, "torch": {"LSTM", "GRU"}, "jax": {"LSTM"}}
_CUDNN_NEEDS = {
    "recurrent_dropout": 0,
    "activation": "tanh",
    "recurrent_activation": "sigmoid",
    "use_bias": True,
    "reset_after": True,
    "unroll": False,
}


class Location(NamedTuple):
    """Where a variable is."""

    devices: tuple[str, ...]  # labels of the accelerators with a copy or a shard; none on the CPU
    offloaded: bool = False


# Gives None for a variable that is not to be counted.
Locate = Callable[[Any], Location | None]


def layers(model: Any) -> Iterator[tuple[Path, Any]]:
    """The model and each layer in it once, with the names that lead there."""
    seen: set[int] = set()
    todo: list[tuple[Path, Any]] = [((), model)]
    while todo:
        path, layer = todo.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield path, layer
            todo += [((*path, inner.name), inner) for inner in reversed(_sublayers(layer))]


def placement(model: Any, locate: Locate) -> Placement | None:
    """Add up the model's variables. One that is replicated or sharded counts once."""
    held, devices = [], set[str]()
    for path, kind, variable in _variables(model):
        if (location := locate(variable)) is None:
            continue
        dtype = str(getattr(variable.dtype, "name", variable.dtype))
        elements = math.prod(size or 0 for size in variable.shape)
        device = location.devices[0] if location.devices else None
        size = elements * _item_bytes(dtype)
        held.append(
            Held(path, kind, device, size, elements, dtype == "float64", location.offloaded)
        )
        if kind in ("weight", "buffer"):
            devices.update(location.devices)
    summary = summarize(held, SEPARATOR)
    return summary and msgspec.structs.replace(summary, devices=tuple(sorted(devices)))


def _variables(model: Any) -> Iterator[tuple[Path, TensorKind, Any]]:
    seen: set[int] = set()
    owners: dict[str, Path] = {}
    for path, layer in layers(model):
        for kind, variable in _own_variables(layer):
            if id(variable) not in seen:
                seen.add(id(variable))
                owner = path or (variable.name,)
                owners.setdefault(getattr(variable, "path", "").replace("/", "_"), owner)
                yield owner, kind, variable
    # A model with its own train_step may keep more optimizers than the one given to `compile`.
    for optimizer in [value for value in vars(model).values() if _is_a(value, "BaseOptimizer")]:
        for variable in optimizer.variables:
            if id(variable) not in seen:
                seen.add(id(variable))
                name = variable.name  # its weight's path, then the slot: "dense_kernel_momentum"
                while name and name not in owners:
                    name = name.rpartition("_")[0]
                yield owners[name] if name else (optimizer.name,), "optimizer-state", variable
    for metric in model.metrics:
        for part in getattr(metric, "metrics", None) or (metric,):
            for variable in part.variables:
                if id(variable) not in seen:
                    seen.add(id(variable))
                    yield (part.name,), "metric-state", variable


def _item_bytes(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


class LayerNames:
    """Finds the layer that an op belongs to, in the form that `Stray.layer` has."""

    def __init__(self, model: Any) -> None:
        self._model = model.name
        self._paths: dict[str, list[Path]] = {}
        self._by_id: dict[int, Path] = {}
        for path, layer in layers(model):
            if path:
                self._paths.setdefault(path[-1], []).append(path)
                self._by_id[id(layer)] = path

    def in_scope(self, scopes: list[str]) -> str | None:
        """The innermost layer among nested name scopes, given from the outside in."""
        found: Path = ()
        root = None
        for scope in scopes:
            # TensorFlow numbers a scope that is opened again. Some Keras versions open all twice.
            names = [scope, re.sub(r"_\d+$", "", scope)]
            if root is None and self._model in names:
                root = scope
            elif scope != root:
                preferred = names if root in (None, self._model) else names[::-1]
                options = [path for name in preferred for path in self._paths.get(name, ())]
                inside = [p for p in options if len(p) > len(found) and p[: len(found)] == found]
                found = min(inside, key=len, default=found)
        return SEPARATOR.join(found) or None

    def in_stack(self, frame: Any) -> str | None:
        """The innermost layer that is being called, from `frame` outwards."""
        while frame is not None:
            if frame.f_code.co_name == "__call__" and (
                path := self._by_id.get(id(frame.f_locals.get("self")))
            ):
                return SEPARATOR.join(path)
            frame = frame.f_back
        return None


def step_functions(
    model: Any, mode: Mode, is_compiled: Callable[[object], bool]
) -> list[tuple[Any, CellType | None]]:
    """The compiled functions that Keras keeps in a step's closures, each with its cell."""
    found, seen = [], set()
    step = getattr(model, "train_function" if mode == "train" else "test_function", None)
    todo: list[tuple[Any, CellType | None]] = [(step, None)]
    while todo:
        value, cell = todo.pop()
        if id(cell or value) in seen:
            continue
        seen.add(id(cell or value))
        if isinstance(value, Wrapper):  # it would answer for the function inside it
            todo.append((value.__wrapped__, None))
        elif is_compiled(value):
            found.append((value, cell))
        elif isinstance(value, FunctionType):
            for inner in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # the cell is empty
                    todo.append((inner.cell_contents, inner))
        elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            todo.append((value.__wrapped__, None))
    return found


def change(before: Sequence[object] | None, after: Sequence[object]) -> str | None:
    """The first input whose shape differs between two batches, as a clause."""
    pairs = zip(before or (), after, strict=False)
    return next((f"input shape {old} became {new}" for old, new in pairs if old != new), None)


def slow_settings(model: Any) -> tuple[SlowSetting, ...]:
    """The settings of the model that put its backend on a slow path."""
    backend = _backend(model)
    slow = []
    if backend == "tensorflow" and sys.modules[backend].config.functions_run_eagerly():
        slow.append(SlowSetting("eager", "tf.config.run_functions_eagerly(True)"))
    elif backend == "jax" and sys.modules[backend].config.jax_disable_jit:
        slow.append(SlowSetting("eager", "jax_disable_jit=True"))
    elif backend != "torch" and model.run_eagerly:
        slow.append(SlowSetting("eager", "run_eagerly=True"))
    elif backend == "jax" and not model.jit_compile:  # JAX has no graph mode short of XLA
        slow.append(SlowSetting("eager", "jit_compile=False"))
    if backend == "torch" and model.jit_compile:  # Keras keeps cuDNN out of torch.compile
        return ()
    wrappers = set()
    for path, layer in layers(model):
        if _is_a(layer, "Bidirectional"):
            wrappers.add(path)
        elif _is_a(layer, *_CUDNN_LAYERS.get(backend, ())) and (why := _without_cudnn(layer)):
            shown = path[:-1] if path[:-1] in wrappers else path
            slow.append(SlowSetting("no-cudnn-rnn", why, SEPARATOR.join(shown)))
    return tuple(dict.fromkeys(slow))


def _without_cudnn(layer: Any) -> str | None:
    """The arguments that rule cuDNN out, unless the user turned it down by name."""
    if getattr(layer, "use_cudnn", "auto") is False:
        return None
    given = {name: getattr(layer, name, needed) for name, needed in _CUDNN_NEEDS.items()}
    given = {name: getattr(value, "__name__", value) for name, value in given.items()}
    return ", ".join(f"{k}={v!r}" for k, v in given.items() if v != _CUDNN_NEEDS[k]) or None


def pipeline(mode: Mode, source: Any, sources: Sources) -> Pipeline | None:
    """Describe a PyDataset, a generator or arrays; None for anything else."""
    if _is_a(source, "PyDataset", "Sequence") and hasattr(source, "on_epoch_end"):
        workers, processes = _workers(source)
        return Pipeline(
            mode,
            "pydataset",
            batches=_batches(source),
            workers=workers if workers > 1 or processes else 0,  # Keras starts no lone thread
            processes=processes,
            site=sources.definition(type(source).__getitem__),
        )
    if inspect.isgenerator(source):
        code = source.gi_code
        own = sources.library(code.co_filename) is None
        site = sources.site(code.co_filename, code.co_firstlineno, code.co_name) if own else None
        return Pipeline(mode, "generator", workers=0, site=site)
    return Pipeline(mode, "arrays") if _all_arrays(source) else None


def _batches(dataset: Any) -> int | None:
    try:
        count = dataset.num_batches if hasattr(type(dataset), "num_batches") else len(dataset)
    except NotImplementedError:  # it is endless
        return None
    return None if count is None else int(count)


def _all_arrays(source: Any) -> bool:
    if isinstance(source, dict):
        source = list(source.values())
    if isinstance(source, list | tuple):  # a few are enough: it may be a long list of samples
        return bool(source) and all(part is None or _all_arrays(part) for part in source[:8])
    return hasattr(source, "shape") or isinstance(source, int | float)


def _is_a(value: object, *names: str) -> bool:
    return any(cls.__name__ in names and "keras" in cls.__module__ for cls in type(value).__mro__)


def _backend(model: Any) -> str:
    if any(cls.__module__.startswith("tf_keras") for cls in type(model).__mro__):
        return "tensorflow"
    return str(sys.modules["keras"].backend.backend())


# Keras's private attributes.


def stored_value(variable: Any) -> Any:
    """A variable's tensor, or None while it has none. The public `value` would then make one."""
    return getattr(variable, "_value", variable)


def _sublayers(layer: Any) -> list[Any]:
    if hasattr(layer, "_flatten_layers"):
        return list(layer._flatten_layers(include_self=False, recursive=False))
    return list(getattr(layer, "layers", ()))


def _own_variables(layer: Any) -> Iterator[tuple[TensorKind, Any]]:
    """A frozen weight stays in the private list of trainable ones, which tells it from a buffer."""
    if hasattr(layer, "_trainable_variables"):
        weights, buffers = layer._trainable_variables, layer._non_trainable_variables
    else:
        inner = {id(weight) for sublayer in _sublayers(layer) for weight in sublayer.weights}
        weights = [weight for weight in layer.trainable_weights if id(weight) not in inner]
        buffers = [weight for weight in layer.non_trainable_weights if id(weight) not in inner]
    yield from (("weight", variable) for variable in weights)
    yield from (("buffer", variable) for variable in buffers)


def _workers(dataset: Any) -> tuple[int, bool]:
    """The public properties warn when a subclass has not called `super().__init__`."""
    return getattr(dataset, "_workers", 1), bool(getattr(dataset, "_use_multiprocessing", False))
