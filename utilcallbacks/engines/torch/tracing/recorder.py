"""Turns the ops of one step into events. Ops that stay on the device are only counted."""

import itertools
from collections.abc import Iterable, Set

from . import contents, kinds, private
from .calls import Call
from .events import Caller, Event, Node, Op, Operand, Schema, TensorInfo
from .hints import Hints
from .holders import Holders
from .places import Place, Places
from .timeline import Stretch

MOST_EVENTS = 20_000  # a Python loop over a tensor's elements could make millions
_SPLITS = ("split_with_sizes", "split", "unsafe_split_with_sizes")
_PRINT = Schema("repr")


class Recorder:
    """One step's ops. `fallen` names those that the device runs on the CPU."""

    def __init__(
        self,
        places: Places,
        holders: Holders,
        hints: Hints,
        fallen: Set[str],
        anomaly_from: int | None,
    ) -> None:
        self.events: list[Event] = []
        self.seconds = 0.0  # of the step, less our own time
        self.gpu_ops = 0
        self.disguised_ops = 0  # of `gpu_ops`, those whose work is in fact done on the CPU
        self._places = places
        self._holders = holders
        self._hints = hints
        self._fallen = fallen
        self._anomaly_from = anomaly_from
        self._device_type = ""
        self._forward: dict[Node, tuple[int | None, Place]] = {}  # with the op's event
        self._printed: Call | None = None
        self._clock = 0.0
        self._previous: Op | None = None

    def record(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if self._places.training.index_at(op.start) >= 0:  # else it is one of our own
                self._advance_clock(op)
                self._record(op, self._places.of(op))
                self._previous = op

    def _advance_clock(self, op: Op) -> None:
        if self._previous is not None and op.schema.computes:
            gap = self._places.training.seconds_between(self._previous.end, op.start)
            self._clock += gap
            self.seconds += gap + _seconds(op)

    def _record(self, op: Op, place: Place) -> None:
        name = op.schema.name
        if op.makes is not None:
            self._forward[op.makes] = None, place
        if place.stretch is not None and place.stretch.call.printing is not None:
            self._printing(op, place.stretch.call.printing)
        elif not op.schema.computes or name in kinds.ALLOCATIONS:
            return
        elif name == "lift_fresh" and op.on_gpu:
            self._made_on_device(op)
        elif not any(not tensor.on_gpu for tensor in (*op.inputs, *op.outputs)):
            if kinds.may_wait(name) and (op.inputs or name == "synchronize"):
                self._add(op, place)
            else:
                self._on_device(op, place)
        elif op.on_gpu or name == "lift_fresh" or not (op.schema.view or name in kinds.READS):
            self._add(op, place)

    def _printing(self, op: Op, printing: Call) -> None:
        """The dozens of ops and copies that turn a tensor into text are one read of it."""
        if op.on_gpu and op.inputs and printing is not self._printed and printing.caller:
            self._printed = printing
            offset = printing.caller_offset
            read = Op(_PRINT, op.thread, op.start, op.end, inputs=op.inputs[:1], on_gpu=True)
            self._add(read, Place(Stretch(printing.caller, offset, offset, True)))
        elif op.on_gpu:
            self._places.count(op, self._places.of(op), launches=True, waits=True)

    def _made_on_device(self, op: Op) -> None:
        """`torch.tensor(list, device=...)` uploads first, and then says that the data is new."""
        before = self._previous
        is_its_result = before and [t.address for t in before.outputs] == [op.inputs[0].address]
        if is_its_result and self.events and self.events[-1].kind == "upload":
            self.events[-1] = self.events[-1]._replace(op="lift_fresh")

    def _on_device(self, op: Op, place: Place) -> None:
        name = op.schema.name
        if kinds.computes(name, op.schema.view):
            self._count(op, place)
        elif self._hints.takes_samples(op):
            caller = self._places.caller(place)
            if caller.role == "user" and caller.site:
                self._hints.took_samples(op, caller.site)
        elif name in _SPLITS and self.events and self.events[-1].gpu_ops == self.gpu_ops:
            last = self.events[-1]
            if last.kind == "download":  # `x.split(sizes.tolist())` needs the sizes on the host
                self.events.append(Event(name, "gpu", last.outputs, (), last.caller))
        self._places.count(op, place, launches=True, waits=False)

    def _count(self, op: Op, place: Place) -> None:
        name = op.schema.name
        self.gpu_ops += 1
        self.disguised_ops += name.strip("_") in self._fallen or name in kinds.HYBRID
        self._hints.computed(op)
        if self._hints.anomaly is None and op.start >= (self._anomaly_from or op.start + 1):
            self._hints.anomaly = self._places.caller(place).site

    def _add(self, op: Op, place: Place) -> None:
        caller, forward = self._caller(op, place)
        if caller.role == "loader":
            for tensor in op.outputs:
                self._holders.loaded(tensor)
            return
        taken = tuple(map(self._operand, op.inputs))
        given = tuple(map(self._operand, op.outputs))
        name = op.schema.name
        kind = kinds.kind_of(name, op.schema.view, taken, given)
        wait = kinds.wait_of(op, kind, staged=bool(place.note and place.note.staged))
        devices = (tensor.device for tensor in (*op.inputs, *op.outputs) if tensor.on_gpu)
        self._device_type = next(devices, self._device_type)
        if op.on_gpu or wait:
            self._places.count(op, place, launches=op.on_gpu, waits=wait is not None)
        if kind == "gpu" or (kind == "upload" and name in kinds.GATHERS):
            self._count(op, place)
        if kind == "gpu" and name.endswith("ctc_loss"):
            taken += self._listed_lengths(op)
        touches_host = any(not operand.on_gpu for operand in (*taken, *given))
        if not (touches_host or wait) or len(self.events) >= MOST_EVENTS:
            return
        if op.makes is not None:
            self._forward[op.makes] = len(self.events), place
        event = Event(
            op.called_as if name == "_linalg_check_errors" else name,
            kind,
            taken,
            given,
            caller,
            wait=wait,
            seconds=_seconds(op),
            clock=self._clock,
            gpu_ops=self.gpu_ops,
            forward=forward,
        )
        self.events.append(self._with_details(event, op, place))

    def _with_details(self, event: Event, op: Op, place: Place) -> Event:
        caller = event.caller
        if event.elements <= 1:
            return event
        if event.kind == "upload" and caller.role != "framework" and event.forward is None:
            text = caller.site.text if caller.site else ""
            source = next(tensor for tensor in op.inputs if not tensor.on_gpu)
            content = contents.content_of(source, self._places.note(place, text), text)
            return event._replace(content=content)
        if event.kind == "cpu" and self._device_type:
            return event._replace(no_kernel=private.lacks_kernel(op.schema, self._device_type))
        return event

    def _listed_lengths(self, op: Op) -> tuple[Operand, ...]:
        """The downloads behind `lengths.tolist()`, which the op takes as plain numbers."""
        listed = sum(op.arguments.get(f"{kind}_lengths") is None for kind in ("input", "target"))
        batch = op.inputs[0].shape[1:2]
        copies = (event.outputs[0] for event in reversed(self.events) if event.kind == "download")
        lengths = (copy for copy in copies if "int" in copy.dtype and (copy.elements,) == batch)
        return tuple(itertools.islice(lengths, listed))

    def _caller(self, op: Op, place: Place) -> tuple[Caller, int | None]:
        """A built-in backward op has no frame of the user's, so it takes its forward op's."""
        caller = self._places.caller(place)
        if op.backward_of is None or op.backward_of not in self._forward:
            return (Caller("framework") if caller.role == "backward" else caller), None
        index, forward_place = self._forward[op.backward_of]
        forward = self._places.caller(forward_place)
        if caller.role != "backward":
            return caller._replace(site=caller.site or forward.site, layer=forward.layer), None
        return (Caller("framework"), None) if index is None else (forward, index)

    def _operand(self, tensor: TensorInfo) -> Operand:
        dtype = str(tensor.dtype).removeprefix("torch.")
        if tensor.on_gpu:
            return Operand(True, dtype, tensor.elements, tensor.bytes)
        holder = self._holders.of(tensor)
        return Operand(False, dtype, tensor.elements, tensor.bytes, tensor.memory, holder)


def _seconds(op: Op) -> float:
    return max(op.end - op.start, 0) / 1e9
