"""The engine for a hand-written loop on JAX, whose steps call functions of the user's."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from typing_extensions import override

from ...records.base import Mode
from ...records.events import Task
from ...records.ops import Trace
from ...records.placement import Placement
from ...runtime.offsets import position
from ...runtime.sites import Sources
from ..base import Tracer
from . import private
from .engine import JaxEngine
from .tracer import StepTracer

_UNSEEN = "the share of ops on the GPU, and host work in functions not compiled in the first step"


class JaxLoopEngine(JaxEngine):
    """Takes the placement from the model's variables, which it has even once they are donated."""

    @override
    def tracer(self) -> Tracer:
        return LoopTracer(self._model, self._task, self._sources, self.placement)


class LoopTracer(StepTracer):
    """Finds the host work in the programs that JAX compiles during the first step of each mode.

    Nothing shows a call of a function that is already compiled, so it gives no count of ops.
    """

    def __init__(
        self, model: Any, task: Task, sources: Sources, placement: Callable[[], Placement | None]
    ) -> None:
        super().__init__(model, task, sources, placement)
        self._thread = threading.get_ident()
        self._compiled: list[tuple[Any, Any]] = []  # each jaxpr, with the place of its call

    @override
    def begin(self, mode: Mode, batch: object) -> bool:
        if mode not in self.wanted:
            return False
        self._mode = mode
        private.watch_lowering(self._on_lowering, self._patches)
        return True

    def _on_lowering(self, jaxpr: Any) -> None:
        if threading.get_ident() == self._thread:
            caller = sys._getframe()
            while caller.f_back and self._sources.library(caller.f_code.co_filename):
                caller = caller.f_back
            self._compiled.append((jaxpr, position(caller.f_code, caller.f_lasti)))

    @override
    def end(self, failed: bool = False) -> Trace | None:
        self._patches.undo()
        compiled, self._compiled = self._compiled, []
        if failed:
            return None
        self.wanted.discard(self._mode)
        program = self._new_program()
        for jaxpr, call in compiled:
            program.add(jaxpr)
            self.launches.add(call)  # a jitted call has no frame, and would pass for host code
        placement = self._placement()
        on_gpu = bool(placement and placement.gpu_bytes)
        unseen = _UNSEEN if on_gpu else None
        trace = Trace(self._mode, work=program.work(on_gpu), static=True, unseen=unseen)
        if on_gpu and self._mode == "train":
            self._callbacks.watch(trace, program.callbacks())
        return trace

    @override
    def close(self) -> None:
        super().close()
        self._compiled = []
