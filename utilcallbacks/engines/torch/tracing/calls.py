"""The Python calls of a step. Each stands for a frame, and keeps none of its variables alive."""

import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any

import torch

from ....runtime.sites import Sources, line_at
from . import private, variables
from .callers import Callers, Frame
from .events import Caller
from .frames import holds_its_snapshot, local_values, outwards, resizes_a_local
from .holders import Holders
from .layers import Layer, layers_of, modules_in
from .objects import is_a, is_array

_LAYER_CALLS = ("forward", "call", "_call_impl")


@dataclass(slots=True, frozen=True)
class Function:
    """What is the same in each call of some code."""

    code: CodeType
    is_users: bool
    is_method: bool
    runs_a_layer: bool  # or an optimizer's step
    prints_tensor: bool
    starts_backward: bool
    starts_compiling: bool
    holds_its_snapshot: bool
    may_resize: bool
    resizes_a_local: bool


@dataclass(slots=True, eq=False)
class Call:
    """One run of a function."""

    function: Function
    caller: "Call | None"
    caller_offset: int
    layer: str | None = None  # the innermost that is at work
    pinned: bool = False  # under `keras.device("cpu")`
    in_outsider: bool = False  # a module is at work that is no part of the model
    printing: "Call | None" = None  # the outermost call that turns a tensor into text
    globals: Mapping[str, Any] | None = None  # of the user's code
    owner: "weakref.ref[Any] | None" = None  # the layer whose method it is

    @property
    def code(self) -> CodeType:
        return self.function.code


class Calls:
    """Makes a `Call` of each frame, on any thread. A large step has a hundred thousand."""

    def __init__(
        self, sources: Sources, layers: Mapping[int, Layer], holders: Holders | None = None
    ) -> None:
        self.stepped: set[int] = set()  # optimizers, by `id`
        self.functions: dict[int, Function] = {}  # by the code's `id`, as its hash is slow
        self.anomaly_from: int | None = None  # when anomaly detection was first on
        self._sources = sources
        self._layers = layers
        self._holders = holders
        self._running: dict[int, Call] = {}  # by the frame's `id`

    def function(self, code: CodeType) -> Function:
        if id(code) not in self.functions:
            self.functions[id(code)] = Function(
                code,
                is_users=self._sources.library(code.co_filename) is None,
                is_method=code.co_varnames[:1] == ("self",) or "self" in code.co_freevars,
                runs_a_layer=code.co_name in (*_LAYER_CALLS, "step"),
                prints_tensor=private.prints_tensor(code),
                starts_backward=private.starts_backward(code),
                starts_compiling=private.starts_compiling(code),
                holds_its_snapshot=holds_its_snapshot(code),
                may_resize=sys.version_info < (3, 12) and "resize" in code.co_names,
                resizes_a_local=resizes_a_local(code),
            )
        return self.functions[id(code)]

    def enter(self, frame: FrameType) -> Call:
        """The frame has just begun, or a generator's has resumed."""
        function = self.functions.get(id(frame.f_code)) or self.function(frame.f_code)
        outer = frame.f_back
        if outer is None:
            call = Call(function, None, 0)
            by_user = True
        else:
            up = self.of(outer)
            call = Call(
                function, up, outer.f_lasti, up.layer, up.pinned, up.in_outsider, up.printing
            )
            by_user = up.function.is_users
        self._running[id(frame)] = call
        if by_user or function.is_users or function.runs_a_layer:
            self._read_state(call, frame)
        if function.prints_tensor and call.printing is None:
            call.printing = call
        return call

    def leave(self, frame: FrameType) -> Call | None:
        """Returns the call that goes on."""
        self._running.pop(id(frame), None)
        outer = frame.f_back
        return None if outer is None else self.of(outer)

    def of(self, frame: FrameType) -> Call:
        """The call of a frame that is under way, and may have begun before the step."""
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

        Before Python 3.12, a hook makes each call of a method hold one more reference.
        """
        site = self._sources.site_of(frame)
        named = variables.on_line(frame, site.text) if site else ()
        return any(v.rest[:1] == ("resize",) and is_array(v.value) for v in named)

    def _read_state(self, call: Call, frame: FrameType) -> None:
        """Only around the user's code and a layer's, which is where any of this changes."""
        call.pinned = private.keras_pins_cpu()
        if self.anomaly_from is None and torch.is_anomaly_enabled():
            self.anomaly_from = perf_counter_ns()
        if call.function.is_users:
            call.globals = frame.f_globals
        if call.function.is_method:
            self._note_owner(call, frame, local_values(frame, ["self"]).get("self"))

    def _note_owner(self, call: Call, frame: FrameType, owner: Any) -> None:
        name = call.code.co_name
        if layer := self._layers.get(id(owner)):
            call.in_outsider = False
            if call.function.is_users or name in _LAYER_CALLS:
                call.layer = layer.name
                call.owner = weakref.ref(owner)
        elif is_a(owner, torch.optim.Optimizer) and name == "step":
            self.stepped.add(id(owner))
        elif is_a(owner, torch.nn.Module) and name != "__init__" and not call.in_outsider:
            wraps_the_model = any(id(inner) in self._layers for inner in modules_in(owner))
            call.in_outsider = not wraps_the_model
            if call.in_outsider and self._holders:
                self._holders.adopt(owner, self._name_of(owner, frame))

    def _name_of(self, module: Any, frame: FrameType) -> str:
        """The variable through which the user calls it."""
        user = self._sources.user_frame(frame.f_back)
        site = self._sources.site_of(user)
        named = variables.on_line(user, site.text) if user and site else ()
        return next((v.name for v in named if v.value is module), type(module).__name__)


def caller_at(callers: Callers, call: Call, line: int | None) -> Caller:
    """Whose code, line and layer an op works for, when `call` issues it from `line`."""
    caller = callers.of(_stack(call, line), call.pinned)
    unnamed = caller.role == "framework" and not caller.site
    if unnamed or caller.role in ("backward", "loader"):
        return caller
    return caller._replace(layer=call.layer)


def current_caller(models: Sequence[Any], sources: Sources, frame: FrameType) -> Caller:
    """Whose code `frame` works for, outside a traced step."""
    call = Calls(sources, layers_of(models)).of(frame)
    return caller_at(Callers(sources), call, frame.f_lineno)


def _stack(call: Call, line: int | None) -> Iterator[Frame]:
    yield call.code.co_filename, call.code.co_name, line
    while (caller := call.caller) is not None:
        line = line_at(caller.code, call.caller_offset) if caller.function.is_users else None
        yield caller.code.co_filename, caller.code.co_name, line
        call = caller
