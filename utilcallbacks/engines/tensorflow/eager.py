"""The ops of a step that runs eagerly, each seen as it is executed."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import tensorflow as tf

from ...runtime.attributes import has
from ...runtime.forks import undo_in_child
from ...runtime.interrupts import from_signal_handler
from ...runtime.patches import Patches
from ...runtime.sites import Sources
from ..keras_model import LayerNames
from . import private
from .devices import is_cpu
from .graphs import PYTHON_OPS
from .ops import Frame, HostOp, Value, is_host_duty, is_plumbing, within_step
from .placed import Seen


class EagerWatch:
    """Watches this thread from when it is made until `stop`. It keeps no tensor."""

    def __init__(self, names: LayerNames, sources: Sources) -> None:
        self._seen = Seen()
        self._names = names
        self._sources = sources
        self._made: dict[tuple[int, Value], HostOp] = {}  # by the id of each host op's outputs
        self._thread = threading.get_ident()
        self._in_python_op = False
        self._error: Exception | None = None
        self._unwatch = private.watch_ops(self._heard)
        # An eager numpy_function is a plain call, which no op callback hears of.
        self._patches = Patches()
        for function, name in private.PYTHON_OPS.items():
            if hasattr(private.script_ops, function):
                self._patches.wrap(private.script_ops, function, partial(self._python_op, name))
        self._stop_reads = private.watch_reads(self._reading)
        if hasattr(private.constant_op, "convert_to_eager_tensor"):
            self._patches.wrap(private.constant_op, "convert_to_eager_tensor", self._converting)
        self._forget = undo_in_child(self.stop)

    def result(self) -> Seen | None:
        """None if this TensorFlow does not tell of its ops."""
        if self._error:
            raise self._error
        return self._seen if self._unwatch else None

    def stop(self) -> None:
        self._forget()
        self._patches.undo()
        self._stop_reads()
        if self._unwatch:
            self._unwatch()

    def _in_step(self) -> bool:
        here = threading.get_ident() == self._thread
        return here and not self._in_python_op and bool(tf.executing_eagerly())

    def _reading(self, tensor: Any) -> None:
        if self._in_step():
            self._apart(self._read, tensor)

    def _read(self, tensor: Any) -> None:
        if not is_cpu(tensor.backing_device) and Value.of(tensor).elements > 1:
            self._seen.reads.append(self._host_op("numpy", [tensor], [], {}))

    def _converting(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensor = original(*args, **kwargs)
        if self._seen.reads and args and has(args[0], "__array_interface__") and self._in_step():
            self._apart(self._uploaded, tensor)
        return tensor

    def _uploaded(self, tensor: Any) -> None:
        """It is the way back if the same layer or function sends it, or the shape is the same."""
        read = self._seen.reads[-1]
        upload = self._host_op("numpy", [], [tensor], {})
        callers = {(file, name) for file, _, name in upload.frames}
        users = [(file, name) for file, _, name in read.frames if not self._sources.library(file)]
        near = bool(users and users[-1] in callers) or (read.layer and read.layer == upload.layer)
        if near or read.values[0].shape == upload.values[0].shape:
            read.up_bytes += upload.values[0].bytes

    def _python_op(
        self, op: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._in_step():
            return original(*args, **kwargs)
        self._in_python_op = True  # the ops of its body are part of it
        try:
            result = original(*args, **kwargs)
        finally:
            self._in_python_op = False
        self._apart(self._called, op, args[1] if len(args) > 1 else kwargs.get("inp"), result)
        return result

    def _heard(
        self, op: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        op = op.decode() if isinstance(op, bytes) else op
        if graph is None and not self._in_python_op and op not in PYTHON_OPS:
            self._apart(self._ran, op, inputs, attrs, outputs)

    def _apart(self, note: Callable[..., None], *args: Any) -> None:
        """This runs inside the user's step, so a failure is kept for `result` to raise."""
        if self._error is None:
            try:
                note(*args)
            except Exception as error:
                if from_signal_handler(error):
                    raise
                self._error = error

    def _called(self, op: str, inputs: Any, outputs: Any) -> None:
        self._add(op, _tensors(inputs), _tensors(outputs), {}).callback = op

    def _ran(self, op_type: str, inputs: Any, attrs: Any, outputs: Any) -> None:
        if op_type.startswith("__") or op_type.endswith("PartitionedCall"):
            self._function_called()
            return
        if is_host_duty(op_type) or (is_plumbing(op_type) and op_type != "ReadVariableOp"):
            return
        given = _tensors(inputs)
        made = _tensors(outputs)
        # An op with no output, such as a variable's update, runs where its first input is.
        placed = (made or given)[:1]
        if not placed:
            return
        if not is_cpu(placed[0].device):
            self._seen.on_gpu(op_type, placed[0].dtype.as_datatype_enum)
            for tensor in given if self._made else ():
                if is_cpu(tensor.backing_device):
                    value = Value.of(tensor)
                    if maker := self._made.get((id(tensor), value)):
                        maker.up_bytes += value.bytes
            return
        pairs = zip(attrs[::2], attrs[1::2], strict=False) if attrs else ()
        dtypes = {name: [getattr(value, "as_datatype_enum", value)] for name, value in pairs}
        dtypes = {name: value for name, value in dtypes.items() if isinstance(value[0], int)}
        self._add(op_type, given, made, dtypes).pinned = is_cpu(private.device_scope())

    def _function_called(self) -> None:
        """A `tf.function` runs as one op. Those that Keras calls by itself hide nothing of note."""
        packages = (self._sources.library(file) for file, _, _ in reversed(_stack(sys._getframe())))
        if next((p for p in packages if p not in ("tensorflow", "utilcallbacks")), "") is None:
            self._seen.unseen = "ops inside the tf.functions that the eager step calls"

    def _add(
        self, op_type: str, given: list[Any], made: list[Any], dtypes: dict[str, list[int]]
    ) -> HostOp:
        op = self._host_op(op_type, given, made, dtypes)
        self._seen.host.append(op)
        self._made.update({(id(tensor), Value.of(tensor)): op for tensor in made})
        return op

    def _host_op(
        self, op_type: str, given: list[Any], made: list[Any], dtypes: dict[str, list[int]]
    ) -> HostOp:
        frames, backward = within_step(_stack(sys._getframe()))
        copied = [Value.of(tensor) for tensor in given if not is_cpu(tensor.backing_device)]
        return HostOp(
            op_type,
            [Value.of(tensor) for tensor in given + made],
            dtypes,
            frames,
            self._names.in_stack(sys._getframe()),
            backward,
            from_gpu=bool(copied),
            down_bytes=sum(value.bytes for value in copied),
        )


def _tensors(values: Any) -> list[Any]:
    """The eager tensors among an op's arguments, which may hold lists and plain numbers."""
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if hasattr(type(values), "backing_device") else []


def _stack(frame: FrameType | None) -> list[Frame]:
    frames = []
    while frame is not None:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]
