"""One op that ran on the host, and what kind of work an op is."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from . import private

Frame = tuple[str, int, str]  # file, line and function

# Ops that compute nothing: control flow, views, and the reading of inputs and variables.
_PLUMBING = re.compile(
    r"_(?!Fused|Mkl|Unary).*|(Host)?Const|Placeholder.*|NoOp|(Ref)?(Identity|Enter|Exit|Merge|Switch)"
    r"|IdentityN|(Ref)?NextIteration|LoopCond|ControlTrigger|(Stateless)?(If|While|Case)|FakeParam"
    r"|(Stateful)?PartitionedCall|Reshape|Squeeze|ExpandDims|Shape|ShapeN|Size|Rank|EnsureShape"
    r"|StopGradient|PreventGradient|Snapshot|Bitcast|ReadVariableOp|VarHandleOp|VariableShape"
    r"|VarIsInitializedOp|DestroyResourceOp|DisableCopyOnRead|BroadcastGradientArgs|BroadcastArgs"
    r"|EmptyTensorList|TensorList(Reserve|Length|ElementShape|(Get|Set)Item|PushBack|PopBack)"
)
# Ops whose place is the host: input, checks, logging and seeds.
_HOST_DUTY = re.compile(
    r".*(Iterator|Dataset|Summary).*|Optional.*|Assert|Print(V2)?|Timestamp|StringFormat"
    r"|StatelessRandomGet.*|Rng(ReadAnd)?Skip"
)
_TABLE = re.compile(r".*(LookupTable|HashTable).*")
_WHOLE = frozenset({"int32", "int64", "uint32", "uint64", "bool"})
_MAX_AXES = 8
_GRADIENTS = ("imperative_grad", "_GradientsHelper")
_STARTS = ("func_graph_from_py_func", "fit", "evaluate")


class Value(NamedTuple):
    """What is known of a tensor."""

    dtype: str
    shape: tuple[int | None, ...] | None
    item_bytes: int

    @classmethod
    def of(cls, tensor: Any) -> "Value":
        shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
        opaque = tensor.dtype in (tf.resource, tf.variant, tf.string)
        return cls(tensor.dtype.name, shape, 0 if opaque else tensor.dtype.size)

    @property
    def elements(self) -> int:
        """A lower bound: an open dimension counts as 1."""
        return 0 if self.shape is None else math.prod(size or 1 for size in self.shape)

    @property
    def bytes(self) -> int:
        """0 unless the whole shape is known."""
        return 0 if self.shape is None or None in self.shape else self.elements * self.item_bytes


@dataclass
class HostOp:
    """An op on the CPU, or one that calls Python from any device."""

    type: str
    values: list[Value]  # its inputs and outputs
    dtypes: Mapping[str, list[int]]  # its type attributes
    frames: list[Frame]  # from the outside in, within the step
    layer: str | None
    backward: bool = False
    pinned: bool = False
    callback: str | None = None  # "py_function" or "numpy_function"
    from_gpu: bool = False
    down_bytes: int = 0
    up_bytes: int = 0

    @property
    def elements(self) -> int:
        return max((value.elements for value in self.values), default=0)

    @property
    def on_text(self) -> bool:
        """Whether it handles strings or a lookup table, which no GPU can hold."""
        strings = any(value.dtype == "string" for value in self.values)
        return (strings or bool(_TABLE.fullmatch(self.type))) and not is_host_duty(self.type)

    @property
    def on_variable(self) -> bool:
        return any(value.dtype == "resource" for value in self.values)

    def is_bookkeeping(self, open_sizes: bool) -> bool:
        """Whether it works on shapes, paddings, seeds or counters: a few integers for each axis."""
        return all(
            value.dtype == "resource" or (value.dtype in _WHOLE and _is_short(value, open_sizes))
            for value in self.values
        )


def _is_short(value: Value, open_sizes: bool) -> bool:
    if value.shape is None or None in value.shape:
        return open_sizes and len(value.shape or ()) <= 1
    return value.elements <= _MAX_AXES * (2 if value.shape[1:] == (2,) else 1)


@functools.cache
def is_plumbing(op_type: str) -> bool:
    return bool(_PLUMBING.fullmatch(op_type))


@functools.cache
def is_host_duty(op_type: str) -> bool:
    return bool(_HOST_DUTY.fullmatch(op_type))


def computes(op_type: str, dtype: int | None) -> bool:
    """Whether an op on the GPU counts. Its int32 kernels do shape arithmetic, in host memory."""
    return dtype != tf.int32.as_datatype_enum and not (
        is_plumbing(op_type) or is_host_duty(op_type)
    )


def missing_kernel(op: HostOp) -> str | None:
    """None if the GPU has a kernel for `op`; else the dtype that it lacks, or "" if it has none."""
    kernels = _accelerator_kernels(op.type)
    if kernels is None:
        return None
    misses = [
        [
            dtype
            for name, ok in kernel.items()
            for dtype in op.dtypes.get(name, ())
            if dtype not in ok
        ]
        for kernel in kernels
    ]
    if not misses:
        return ""
    nearest = min(misses, key=len)
    return str(tf.as_dtype(nearest[0]).name) if nearest else None


@functools.cache
def _accelerator_kernels(op_type: str) -> list[dict[str, frozenset[int]]] | None:
    """For each kernel, the dtypes that it takes. None if the op is not known."""
    kernels = private.kernels(op_type)
    if not kernels:
        return None
    return [
        {limit.name: frozenset(limit.allowed_values.list.type) for limit in kernel.constraint}
        for kernel in kernels
        if "CPU" not in kernel.device_type and not kernel.device_type.startswith(("XLA", "TPU"))
    ]


def within_step(frames: list[Frame]) -> tuple[list[Frame], bool]:
    """The part of a stack inside the step, function or gradient; and whether it is a gradient."""
    start = 0
    backward = False
    for index, (file, _, function) in enumerate(frames):
        if function in _GRADIENTS and "tensorflow" in file:
            start = index + 1
            backward = True
        elif function in _STARTS and ("tensorflow" in file or "keras" in file):
            start = index + 1
    return frames[start:], backward
