"""Observes the ops of an eager step as each is executed."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import tensorflow as tf

from ...runtime import clock
from ...runtime.attributes import has
from ...runtime.interrupts import from_signal_handler
from ...runtime.patches import Patches
from ...runtime.sites import Sources
from ..keras_model import LayerNames
from ..stacks import stack_from
from . import private
from .devices import is_cpu
from .graphs import PYTHON_OPS
from .ops import HostOp, Value, belongs_on_host, is_structural, within_step
from .placed import StepOps


class EagerWatch:
    """Watches the calling thread's ops from its creation until `stop`. It keeps no tensor."""

    def __init__(self, names: LayerNames, sources: Sources) -> None:
        self._ops = StepOps()
        self._names = names
        self._sources = sources
        self._producers: dict[tuple[int, Value], HostOp] = {}  # by the id of each host op's outputs
        self._thread = threading.get_ident()
        self._is_paused = False
        self._error: Exception | None = None
        self._patches = Patches()
        self._sees_ops = private.watch_ops(self._on_op, self._patches)
        # An eager numpy_function is a plain call, which triggers no op callback.
        for function, name in private.PYTHON_OPS.items():
            if hasattr(private.script_ops, function):
                self._patches.wrap(
                    private.script_ops, function, partial(self._around_python_op, name)
                )
        private.watch_reads(self._on_numpy, self._patches)
        if hasattr(private.constant_op, "convert_to_eager_tensor"):
            self._patches.wrap(
                private.constant_op, "convert_to_eager_tensor", self._around_conversion
            )

    def result(self) -> StepOps | None:
        """Return the step's ops, or None if this TensorFlow has no op callbacks."""
        if self._error:
            raise self._error
        return self._ops if self._sees_ops else None

    def stop(self) -> None:
        self._patches.undo()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out what runs within, as it is accounted for in another way."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _in_step(self) -> bool:
        here = threading.get_ident() == self._thread
        return here and not self._is_paused and bool(tf.executing_eagerly())

    def _on_numpy(self, tensor: Any) -> None:
        if self._in_step():
            self._guarded(self._note_download, tensor)

    def _note_download(self, tensor: Any) -> None:
        if not is_cpu(tensor.backing_device) and Value.of(tensor).elements > 1:
            self._ops.reads.append(self._host_op("numpy", [tensor], [], {}))

    def _around_conversion(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensor = original(*args, **kwargs)
        if self._ops.reads and args and has(args[0], "__array_interface__") and self._in_step():
            self._guarded(self._note_upload, tensor)
        return tensor

    def _note_upload(self, tensor: Any) -> None:
        """Count an upload as the return trip of the latest download, if the two belong together.

        They do if the same layer or function sends it, or if the shape is the same.
        """
        read = self._ops.reads[-1]
        upload = self._host_op("numpy", [], [tensor], {})
        callers = {(file, name) for file, _, name in upload.frames}
        user_frames = [
            (file, name) for file, _, name in read.frames if not self._sources.library(file)
        ]
        same_code = bool(user_frames and user_frames[-1] in callers) or (
            read.layer and read.layer == upload.layer
        )
        if same_code or read.values[0].shape == upload.values[0].shape:
            read.up_bytes += upload.values[0].bytes

    def _around_python_op(
        self, op: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Wrap `py_function` or `numpy_function`, to note it as one host op."""
        if not self._in_step():
            return original(*args, **kwargs)
        started = clock.now()
        with self.paused():  # the ops of its body are part of it
            result = original(*args, **kwargs)
        inputs = args[1] if len(args) > 1 else kwargs.get("inp")
        self._guarded(self._note_python_op, op, inputs, result, clock.now() - started)
        return result

    def _on_op(
        self, op: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        """Receive TensorFlow's op callback."""
        op = op.decode() if isinstance(op, bytes) else op
        if graph is None and not self._is_paused and op not in PYTHON_OPS:
            self._guarded(self._ran, op, inputs, attrs, outputs)

    def _guarded(self, note: Callable[..., None], *args: Any) -> None:
        """Call `note` inside the user's step, keeping any error for `result` to raise."""
        if self._error is None:
            try:
                note(*args)
            except Exception as error:
                if from_signal_handler(error):
                    raise
                self._error = error

    def _note_python_op(self, op: str, inputs: Any, outputs: Any, seconds: float) -> None:
        added = self._add(op, _tensors(inputs), _tensors(outputs), {})
        added.callback = op
        added.seconds = seconds

    def _ran(self, op_type: str, inputs: Any, attrs: Any, outputs: Any) -> None:
        """Count an op that ran on the GPU, or keep one that ran on the CPU."""
        if op_type.startswith("__") or op_type.endswith("PartitionedCall"):
            self._note_function_call()
            return
        if belongs_on_host(op_type) or (is_structural(op_type) and op_type != "ReadVariableOp"):
            return
        inputs = _tensors(inputs)
        outputs = _tensors(outputs)
        # An op with no output, such as a variable's update, runs where its first input is.
        placed = (outputs or inputs)[:1]
        if not placed:
            return
        if not is_cpu(placed[0].device):
            self._ops.count_gpu_op(op_type, placed[0].dtype.as_datatype_enum)
            for tensor in inputs if self._producers else ():
                if is_cpu(tensor.backing_device):
                    value = Value.of(tensor)
                    if producer := self._producers.get((id(tensor), value)):
                        producer.up_bytes += value.bytes
            return
        pairs = zip(attrs[::2], attrs[1::2], strict=False) if attrs else ()
        dtypes = {name: [getattr(value, "as_datatype_enum", value)] for name, value in pairs}
        dtypes = {name: value for name, value in dtypes.items() if isinstance(value[0], int)}
        self._add(op_type, inputs, outputs, dtypes).pinned = is_cpu(private.device_scope())

    def _note_function_call(self) -> None:
        """Note that a user's `tf.function` hid its ops, as it runs as a single op.

        Those that Keras calls by itself hide nothing of interest.
        """
        packages = (self._sources.library(file) for file, _, _ in stack_from(sys._getframe()))
        if next((p for p in packages if p not in ("tensorflow", "utilcallbacks")), "") is None:
            self._ops.unseen = "ops inside the tf.functions that the eager step calls"
            self._ops.not_counted = "tf.functions"

    def _add(
        self, op_type: str, inputs: list[Any], outputs: list[Any], dtypes: dict[str, list[int]]
    ) -> HostOp:
        op = self._host_op(op_type, inputs, outputs, dtypes)
        self._ops.host.append(op)
        self._producers.update({(id(tensor), Value.of(tensor)): op for tensor in outputs})
        return op

    def _host_op(
        self, op_type: str, inputs: list[Any], outputs: list[Any], dtypes: dict[str, list[int]]
    ) -> HostOp:
        """Describe the op that is running now, with its stack and its layer."""
        frames, backward = within_step(stack_from(sys._getframe())[::-1])
        copied = [Value.of(tensor) for tensor in inputs if not is_cpu(tensor.backing_device)]
        return HostOp(
            type=op_type,
            values=[Value.of(tensor) for tensor in inputs + outputs],
            dtypes=dtypes,
            frames=frames,
            layer=self._names.in_stack(sys._getframe()),
            backward=backward,
            from_gpu=bool(copied),
            down_bytes=sum(value.bytes for value in copied),
        )


def _tensors(values: Any) -> list[Any]:
    """Return the eager tensors among an op's arguments, which may hold lists and numbers."""
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if hasattr(type(values), "backing_device") else []
