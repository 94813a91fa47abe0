"""Where a JAX step calls back to the host."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from ...records.base import Mode
from ...records.ops import Trace
from ...records.placement import Placement
from ...runtime.attributes import has
from ...runtime.forks import undo_in_child
from ...runtime.patches import Patches
from ...runtime.sites import Sources
from ..base import Tracer
from ..keras_model import LayerNames, step_functions
from . import private
from .program import CALLBACKS, Program


class StepTracer(Tracer):
    """Reads a jitted step's program once, and watches an eager step whenever it is asked to."""

    # Host callbacks are worth knowing of before there is a GPU to stall.
    works_without_gpu = True

    def __init__(
        self, model: Any, sources: Sources, placement: Callable[[], Placement | None]
    ) -> None:
        super().__init__()
        self.wanted = {"train", "validation"}
        self._model = model
        self._sources = sources
        self._placement = placement
        self._mode: Mode = "train"
        self._read: dict[Mode, Any] = {}  # the function that each mode's trace came from
        self._cells: list[tuple[Any, Any]] = []
        self._call: tuple[Any, tuple[Any, ...]] | None = None
        self._patches = Patches()
        self._forget: Callable[[], object] = lambda: None
        self._eager: Program | None = None

    def begin(self, mode: Mode, batch: object) -> bool:
        self._mode = mode
        jitted = [] if jax.config.jax_disable_jit else step_functions(self._model, mode, _is_jitted)
        if not jitted:
            self._eager = self._program()
            for primitive in private.callback_primitives():
                heard = partial(self._bound, primitive.name, threading.get_ident())
                self._patches.wrap(primitive, "bind", heard)
            return True
        if self._read.get(mode) is jitted[0][0]:
            return False
        self._read[mode] = jitted[0][0]
        # JAX gives its cached program only for the very same arguments, and Keras shows them to
        # no callback. So for this one step a stand-in takes the function's place in the closure.
        self._cells = [(cell, function) for function, cell in jitted if cell is not None]
        self._forget = undo_in_child(self._restore_cells)
        for cell, function in self._cells:
            cell.cell_contents = _StandIn(function, self._called)
        return True

    def _called(self, function: Any, *args: Any) -> Any:
        self._restore_cells()  # before it is traced: one jitted function may call another
        self._call = (function, args)
        return function(*args)

    def _bound(self, name: str, thread: int, bind: Any, /, *args: Any, **params: Any) -> Any:
        results = bind(*args, **params)
        caller = sys._getframe(1)
        while caller.f_back and self._sources.library(caller.f_code.co_filename) == "utilcallbacks":
            caller = caller.f_back
        # JAX binds a callback again to differentiate or run it. Only the public call is the user's.
        if self._eager and threading.get_ident() == thread and caller.f_code.co_name in CALLBACKS:
            self._eager.add_call(name, caller, args, results)
        return results

    def end(self, failed: bool = False) -> Trace | None:
        call = self._call
        eager = self._eager
        self.close()
        if failed:  # it stays wanted: running out of data is a failure too
            self._read.pop(self._mode, None)
            return None
        self.wanted.discard(self._mode)
        placement = self._placement()
        on_gpu = bool(placement and placement.gpu_bytes)
        if eager:
            unseen = "the count of ops, as the step is not jitted" if on_gpu else None
            return Trace(self._mode, work=eager.work(on_gpu), static=True, unseen=unseen)
        if call is None:
            return Trace(self._mode, unseen="host callbacks in this model's own step function")
        program = self._program()
        program.add(call[0].trace(*call[1]).jaxpr)
        return Trace(
            self._mode,
            gpu_ops=program.device_ops if on_gpu else 0,
            cpu_ops=program.host_ops + (0 if on_gpu else program.device_ops),
            work=program.work(on_gpu),
            static=True,
            float64_ops=program.float64_ops if on_gpu else 0,
        )

    def close(self) -> None:
        self._restore_cells()
        self._patches.undo()
        self._call = self._eager = None

    def _restore_cells(self) -> None:
        cells, self._cells = self._cells, []
        self._forget()
        for cell, function in cells:
            cell.cell_contents = function

    def _program(self) -> Program:
        return Program(self._sources, LayerNames(self._model))


class _StandIn:
    """Passes for a jitted function, also to a second monitor."""

    def __init__(self, function: Any, called: Callable[..., Any]) -> None:
        self._function = function
        self._called = called

    def __call__(self, *args: Any) -> Any:
        return self._called(self._function, *args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


def _is_jitted(value: object) -> bool:
    jitted = callable(value) and has(value, "eval_shape") and has(value, "trace")
    return jitted or isinstance(value, _StandIn)
