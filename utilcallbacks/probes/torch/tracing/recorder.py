"""Turns the ops of one step into events. Ops that stay on the device are only counted."""

import itertools
import time
from collections.abc import Iterable, Set
from types import FrameType
from typing import Any

import torch

from . import kinds, private
from .contents import content_of
from .events import Caller, Content, Event, Operand
from .frames import local, outwards
from .hints import Hints
from .holders import Memories
from .private import Op
from .stacks import Stacks

MOST_EVENTS = 20_000  # a Python loop over a tensor's elements could make millions
_SPLITS = ("split_with_sizes", "split", "unsafe_split_with_sizes")


class Recorder:
    """One step's ops. It is called on the training thread and on autograd's."""

    def __init__(self, stacks: Stacks, memories: Memories, hints: Hints, fallen: Set[str]) -> None:
        self.events: list[Event] = []
        self.seconds = 0.0  # of the step, less our own time
        self.gpu_ops = 0
        self.disguised_ops = 0  # of `gpu_ops`, those whose work is in fact done on the CPU
        self.stepped: set[int] = set()  # optimizers, by `id`
        self.error: Exception | None = None
        self.stacks, self.hints = stacks, hints
        self._memories, self._fallen = memories, fallen
        self._ops: dict[Any, Op] = {}
        self._device_type = ""
        self._node = private.forward_node()
        self._forward: dict[int, tuple[int | None, Caller]] = {}  # by autograd node
        self._in_backward = False
        self._clock, self._left_at = 0.0, time.perf_counter()

    def record(
        self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, began: float, ended: float
    ) -> None:
        """Take an op that has run. An error is held, as it would surface in the user's op."""
        if self.error is not None:
            return
        try:
            gap = max(began - self._left_at, 0.0)
            self._clock += gap
            self.seconds += gap + ended - began
            if func not in self._ops:
                self._ops[func] = private.describe(func)
            self._record(self._ops[func], args, kwargs, result, ended - began)
        except Exception as error:
            self.error = error
        self._left_at = time.perf_counter()

    def _record(self, op: Op, args: Any, kwargs: Any, result: Any, seconds: float) -> None:
        if not op.counts:
            if args and isinstance(args[0], str) and args[0].startswith("Optimizer.step#"):
                self._note_optimizer()
            return
        inputs, outputs = _tensors((*args, *kwargs.values())), _tensors((result,))
        if kinds.reads_only_shape(op.name):
            inputs = []
        tensors = inputs + outputs
        if any(tensor.is_meta for tensor in tensors) or not (tensors or op.name == "synchronize"):
            return
        backward = private.backward_node()
        if backward is not None and not self._in_backward:
            self.hints.peak()  # every activation is alive at the turn
        self._in_backward = backward is not None
        made = self._new_node() if backward is None else None
        on_host = [tensor.is_cpu for tensor in tensors]
        if not any(on_host) and not kinds.may_wait(op.name):
            self._on_device(op, args, inputs, outputs, made)
        elif not (tensors and all(on_host) and _changes_nothing(op, inputs, outputs)):
            arguments = dict(zip(op.parameters, args, strict=False), **kwargs)
            self._add(op, arguments, inputs, outputs, seconds, made, backward)

    def _new_node(self) -> int | None:
        """The autograd node that this op is the first to run for. Each thread numbers its own."""
        node = private.forward_node()
        if node == self._node or not self.stacks.on_training_thread:
            return None
        self._node = node
        return node

    def _on_device(self, op: Op, args: Any, inputs: Any, outputs: Any, made: int | None) -> None:
        frame = self.stacks.issuer()
        if made is not None and not torch.is_grad_enabled():  # a custom function's forward
            self._forward[made] = None, self.stacks.caller(frame)
        if kinds.computes_on_gpu(op.name, op.view):
            self._count(op, inputs, outputs)
        elif self.hints.takes_samples(op.name, args):
            caller = self.stacks.caller(frame)
            if caller.role == "user" and caller.site:
                self.hints.took_samples(op.name, args, caller.site)
        elif op.name in _SPLITS and self.events and self.events[-1].gpu_ops == self.gpu_ops:
            last = self.events[-1]
            if last.kind == "download":  # `x.split(sizes.tolist())` needs the sizes on the host
                self.events.append(Event(op.name, "gpu", last.outputs, (), last.caller))
        self.stacks.note(frame, launches=True, waits=False)

    def _count(self, op: Op, inputs: Any, outputs: Any) -> None:
        self.gpu_ops += 1
        self.disguised_ops += op.name.strip("_") in self._fallen or op.name in kinds.HYBRID
        self.hints.computed(op.name, inputs, outputs)
        if self.hints.anomaly is None and torch.is_anomaly_enabled():
            self.hints.anomaly = self.stacks.caller(self.stacks.issuer()).site

    def _add(
        self,
        op: Op,
        arguments: dict[str, Any],
        inputs: list[Any],
        outputs: list[Any],
        seconds: float,
        made: int | None,
        backward: int | None,
    ) -> None:
        frame = self.stacks.issuer()
        caller, forward = self._caller(frame, backward)
        if caller.role == "loader":  # what a loader makes within the step is one more batch
            for tensor in outputs:
                if tensor.is_cpu:
                    self._memories.of(tensor, search=False, loaded=True)
            return
        own = caller.role != "framework"
        if own and any(tensor.is_cpu and self._memories.is_unclaimed(tensor) for tensor in inputs):
            self._memories.adopt(self.stacks.outsider(frame))
        taken = tuple(self._operand(t, search=own or t.numel() > 1) for t in inputs)
        given = tuple(self._operand(t, search=False) for t in outputs)
        kind = kinds.kind_of(op.name, op.view, taken, given)
        sent = next((tensor for tensor in inputs if tensor.is_cpu), None)
        wait = kinds.wait_of(op.name, kind, arguments, taken, sent)
        device = next((tensor for tensor in (*inputs, *outputs) if not tensor.is_cpu), None)
        if device is not None or wait:
            self._device_type = self._device_type if device is None else device.device.type
            self.stacks.note(frame, launches=device is not None, waits=wait is not None)
        if kind == "gpu" or (kind == "upload" and op.name in kinds.GATHERS):
            self._count(op, inputs, outputs)
        if kind == "gpu" and op.name.endswith("ctc_loss"):
            taken += self._listed_lengths(arguments)
        touches_host = any(not operand.on_gpu for operand in (*taken, *given))
        if not (touches_host or wait) or len(self.events) >= MOST_EVENTS:
            return
        if made is not None:
            self._forward[made] = len(self.events), caller
        name = str(arguments.get("api_name", op.name)).removeprefix("torch.").replace(".", "_")
        event = Event(
            name, kind, taken, given, caller, wait, seconds, self._clock, self.gpu_ops, forward
        )
        if kind == "upload" and own and forward is None and event.elements > 1:
            event = event._replace(
                content=self._content(inputs[0] if sent is None else sent, frame)
            )
        elif kind == "cpu" and self._device_type and event.elements > 1:
            event = event._replace(no_kernel=private.lacks_kernel(op, self._device_type))
        self.events.append(event)

    def _listed_lengths(self, arguments: dict[str, Any]) -> tuple[Operand, ...]:
        """The downloads behind `lengths.tolist()`, which the op takes as plain numbers."""
        counts = [len(value) for value in arguments.values() if isinstance(value, list | tuple)]
        copies = (event.outputs[0] for event in reversed(self.events) if event.kind == "download")
        lengths = (copy for copy in copies if "int" in copy.dtype and copy.elements in counts)
        return tuple(itertools.islice(lengths, len(counts)))

    def _caller(self, frame: FrameType | None, backward: int | None) -> tuple[Caller, int | None]:
        """A built-in backward op has no frame of the user's, so it takes its forward op's."""
        caller = self.stacks.caller(frame)
        index, forward = self._forward.get(-1 if backward is None else backward, (None, None))
        if caller.role == "backward":
            return (forward, index) if forward else (Caller("framework"), None)
        if forward is not None:
            caller = caller._replace(site=caller.site or forward.site, layer=forward.layer)
        return caller, None

    def _operand(self, tensor: Any, search: bool) -> Operand:
        elements, dtype = int(tensor.numel()), str(tensor.dtype).removeprefix("torch.")
        size = elements * tensor.element_size()
        if not tensor.is_cpu:
            return Operand(True, dtype, elements, size)
        return Operand(False, dtype, elements, size, *self._memories.of(tensor, search))

    def _content(self, source: Any, frame: FrameType | None) -> Content:
        user = self.stacks.user_frame(frame)
        return content_of(source, user, self.stacks.text(user))

    def _note_optimizer(self) -> None:
        for frame in outwards(self.stacks.issuer()):
            if frame.f_code.co_filename.endswith("optimizer.py"):
                self.stepped.add(id(local(frame, "self")))
                return


def _tensors(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _changes_nothing(op: Op, inputs: list[Any], outputs: list[Any]) -> bool:
    """Whether an op on CPU tensors only reads a value, or gives a view of its input."""
    if op.name in kinds.READS:
        return True
    if op.name == "lift_fresh" or not (op.view and inputs and outputs):
        return False
    return private.storage_of(inputs[0]) is private.storage_of(outputs[0])  # `reshape` may copy
