"""Tracks the Python calls of a step.

A `Call` stands for a frame, and unlike the frame keeps none of its variables alive.
"""

import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any

import torch

from ....runtime.offsets import line_at
from ....runtime.sites import Sources
from ...stacks import outwards
from ..private import modules_in
from . import private, variables
from .callers import Callers, Frame
from .events import Caller
from .frames import holds_its_snapshot, local_values, resizes_a_local
from .holders import HolderIndex
from .layers import Layer, layers_of
from .objects import is_a, is_array

_LAYER_CALLS = ("forward", "call", "_call_impl")


@dataclass(slots=True, frozen=True)
class Function:
    """The facts about a code object that are the same in each of its calls."""

    code: CodeType
    is_users: bool
    is_method: bool
    runs_a_layer: bool  # or an optimizer's step
    prints_tensor: bool
    starts_backward: bool
    starts_compiling: bool
    launches_triton: bool
    holds_its_snapshot: bool
    may_resize: bool
    resizes_a_local: bool


@dataclass(slots=True, eq=False)
class Call:
    """One call of a function, linked to its caller."""

    function: Function
    caller: "Call | None"
    caller_offset: int
    layer: str | None = None  # the innermost layer that is running
    pinned: bool = False  # under `keras.device("cpu")`
    in_outsider: bool = False  # a module outside the model is running
    printing: "Call | None" = None  # the outermost call that turns a tensor into text
    module: int = 0  # the `id` of the innermost module that is running, in the model or not
    in_backward: bool = False  # known only of a thread's outermost call
    globals: Mapping[str, Any] | None = None  # of the user's code
    owner: "weakref.ref[Any] | None" = None  # the layer whose method it is

    @property
    def code(self) -> CodeType:
        return self.function.code


class Calls:
    """Makes a `Call` of each frame, on any thread. A large step has a hundred thousand."""

    def __init__(
        self, sources: Sources, layers: Mapping[int, Layer], holders: HolderIndex | None = None
    ) -> None:
        self.stepped: set[int] = set()  # optimizers, by `id`
        self.updates: dict[Call, str] = {}  # each call of an optimizer's `step`, with its class
        self.functions: dict[int, Function] = {}  # by the code's `id`, as its hash is slow
        self.anomaly_from: int | None = None  # when anomaly detection was first on
        self._sources = sources
        self._layers = layers
        self._holders = holders
        self._running: dict[int, Call] = {}  # by the frame's `id`

    def function(self, code: CodeType) -> Function:
        """Return the facts about `code`, which are worked out once."""
        if id(code) not in self.functions:
            self.functions[id(code)] = Function(
                code,
                is_users=self._sources.library(code.co_filename) is None,
                is_method=code.co_varnames[:1] == ("self",) or "self" in code.co_freevars,
                runs_a_layer=code.co_name in (*_LAYER_CALLS, "step"),
                prints_tensor=private.prints_tensor(code),
                starts_backward=private.starts_backward(code),
                starts_compiling=private.starts_compiling(code),
                launches_triton=private.launches_triton(code),
                holds_its_snapshot=holds_its_snapshot(code),
                may_resize=sys.version_info < (3, 12) and "resize" in code.co_names,
                resizes_a_local=resizes_a_local(code),
            )
        return self.functions[id(code)]

    def enter(self, frame: FrameType) -> Call:
        """Make the call of a frame that has just begun, or of a generator that has resumed."""
        function = self.functions.get(id(frame.f_code)) or self.function(frame.f_code)
        outer = frame.f_back
        if outer is None:
            call = Call(function, None, 0, in_backward=private.in_backward())
            by_user = True
        else:
            parent = self.of(outer)
            call = Call(
                function,
                parent,
                outer.f_lasti,
                parent.layer,
                parent.pinned,
                parent.in_outsider,
                parent.printing,
                parent.module,
            )
            by_user = parent.function.is_users
        self._running[id(frame)] = call
        if by_user or function.is_users or function.runs_a_layer:
            self._read_context(call, frame)
        if function.prints_tensor and call.printing is None:
            call.printing = call
        return call

    def leave(self, frame: FrameType) -> Call | None:
        """Forget a frame that returns, and return the call that goes on."""
        self._running.pop(id(frame), None)
        outer = frame.f_back
        return None if outer is None else self.of(outer)

    def of(self, frame: FrameType) -> Call:
        """Return the call of a running frame, which may have begun before the step."""
        call = self._running.get(id(frame))
        if call is not None and call.function.code is frame.f_code:
            return call
        for outer in reversed(list(outwards(frame))):
            known = self._running.get(id(outer))
            if known is None or known.code is not outer.f_code:
                self.enter(outer)
        return self._running[id(frame)]

    def resizes_an_array(self, frame: FrameType) -> bool:
        """Whether the line calls NumPy's `resize`, which refuses an array that others refer to.

        Before Python 3.12, a hook makes each call of a method hold one more reference. Python 3.10
        has a second hazard, which `resizes_a_local` detects before the line is reached.
        """
        site = self._sources.site_of(frame)
        named = variables.on_line(frame, site.text) if site else ()
        return any(v.rest[:1] == ("resize",) and is_array(v.value) for v in named)

    def _read_context(self, call: Call, frame: FrameType) -> None:
        """Read the Keras device scope, anomaly detection and the method's `self`.

        It is called only around the user's code and a layer's, which is where any of these changes.
        """
        call.pinned = private.keras_pins_cpu()
        if self.anomaly_from is None and torch.is_anomaly_enabled():
            self.anomaly_from = perf_counter_ns()
        if call.function.is_users:
            call.globals = frame.f_globals
        if call.function.is_method:
            self._note_owner(call, frame, local_values(frame, ["self"]).get("self"))

    def _note_owner(self, call: Call, frame: FrameType, owner: Any) -> None:
        """Note that `owner` is at work: a layer, an optimizer, or a module outside the model."""
        name = call.code.co_name
        if name in _LAYER_CALLS and is_a(owner, torch.nn.Module):
            call.module = id(owner)
        if layer := self._layers.get(id(owner)):
            call.in_outsider = False
            if call.function.is_users or name in _LAYER_CALLS:
                call.layer = layer.name
                call.owner = weakref.ref(owner)
        elif is_a(owner, torch.optim.Optimizer) and name == "step":
            self.stepped.add(id(owner))
            self.updates[call] = type(owner).__name__
        elif is_a(owner, torch.nn.Module) and name != "__init__" and not call.in_outsider:
            wraps_the_model = any(id(inner) in self._layers for inner in modules_in(owner))
            call.in_outsider = not wraps_the_model
            if call.in_outsider and self._holders:
                self._holders.adopt(owner, self._name_of(owner, frame))

    def _name_of(self, module: Any, frame: FrameType) -> str:
        """Return the name of the variable through which the user calls `module`."""
        user = self._sources.user_frame(frame.f_back)
        site = self._sources.site_of(user)
        named = variables.on_line(user, site.text) if user and site else ()
        return next((v.name for v in named if v.value is module), type(module).__name__)


def caller_at(callers: Callers, call: Call, line: int | None) -> Caller:
    """Return whose code, line and layer an op belongs to, when `call` issues it from `line`."""
    caller = callers.of(stack_of(call, line), call.pinned)
    unnamed = caller.role == "framework" and not caller.site
    if unnamed or caller.role in ("backward", "loader"):
        return caller
    return caller._replace(layer=call.layer)


def current_caller(models: Sequence[Any], sources: Sources, frame: FrameType) -> Caller:
    """Return whose code, line and layer `frame` belongs to, outside a traced step."""
    call = Calls(sources, layers_of(models)).of(frame)
    return caller_at(Callers(sources), call, frame.f_lineno)


def stack_of(call: Call, line: int | None) -> Iterator[Frame]:
    """Yield the frames from `call` outwards. Only the user's outer frames have a line."""
    yield call.code.co_filename, call.code.co_name, line
    while (caller := call.caller) is not None:
        line = line_at(caller.code, call.caller_offset) if caller.function.is_users else None
        yield caller.code.co_filename, caller.code.co_name, line
        call = caller
