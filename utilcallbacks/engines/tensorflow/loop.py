"""The engine for a hand-written loop on TensorFlow, whose steps call functions of the user's."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from msgspec.structs import replace
from typing_extensions import override

from ...records.base import Mode
from ...records.events import Task
from ...records.ops import Trace
from ...records.placement import Placement
from ...records.setup import Compile
from ...runtime.sites import Sources
from ..base import Tracer
from ..keras_model import LayerNames
from . import private
from .compiles import Compiles
from .devices import any_accelerator
from .eager import EagerWatch
from .engine import TensorFlowEngine
from .tracer import StepTracer


class TensorFlowLoopEngine(TensorFlowEngine):
    """Learns from its tracer which `tf.function`s the steps call."""

    @override
    def tracer(self) -> Tracer:
        return LoopTracer(self._model, self._task, self._sources, self.placement, self._compiles)

    @override
    def compiled(self, mode: Mode, batch: object) -> Compile | None:
        return super().compiled(mode, [batch])


@dataclass
class _Calls:
    """A step's calls of one `tf.function`."""

    function: Any
    count: int = 0
    batch: list[Any] = field(default_factory=list)
    collected: list[Any] = field(default_factory=list)  # its placed graphs


class LoopTracer(StepTracer):
    """Adds up a step's eager ops, and the graph of each `tf.function` that it calls.

    A mode's first step has its graphs read, since TensorFlow shows them at a function's first call.
    Its eager ops build the optimizer and the like, so those of the second step are watched.
    """

    def __init__(
        self,
        model: Any,
        task: Task,
        sources: Sources,
        placement: Callable[[], Placement | None],
        compiles: Compiles,
    ) -> None:
        super().__init__(model, task, sources, placement)
        self._compiles = compiles
        self._thread = threading.get_ident()
        self._calls: dict[int, _Calls] = {}  # by the id of their function
        self._past_first_step: set[Mode] = set()

    @override
    def begin(self, mode: Mode, batch: object) -> bool:
        if not any_accelerator():
            self.wanted.clear()
            return False
        if mode in self._traced_function:  # its graphs are the same in every step
            return False
        if private.user_collects_graphs():
            self._defer()
            return False
        self._mode = mode
        private.watch_calls(self._around_call, self._patches)
        if mode in self._past_first_step:
            self._eager = EagerWatch(LayerNames(self._model), self._sources)
        return True

    def _around_call(self, function: Any, call: Callable[[], Any], arguments: Any) -> Any:
        if threading.get_ident() != self._thread or self._collecting or not tf.executing_eagerly():
            return call()
        self._compiles.follow(self._mode, function)
        calls = self._calls.setdefault(id(function), _Calls(function))
        calls.count += 1
        self._batch = []
        self._keep_batch(arguments)
        calls.batch = self._batch
        # Each function's graphs are collected apart, as two steps' ops have many names in common.
        is_free = private.can_collect_graphs() and not private.user_collects_graphs()
        if is_free and not private.uses_xla(function):
            private.collect_graphs()
            self._collecting = True
        with self._eager.paused() if self._eager else nullcontext():
            try:
                return call()
            finally:
                calls.collected += private.collected_graphs() if self._collecting else []
                self._collecting = False

    @override
    def end(self, failed: bool = False) -> Trace | None:
        eager = self._eager
        called, self._calls = self._calls, {}
        self._stop()
        if failed or private.user_collects_graphs():  # the step may have begun a trace
            return None
        readings = []
        for calls in called.values():
            self._functions = [calls.function]
            if reading := self._read_function(calls.collected, calls.batch):
                readings.append(reading.repeated(calls.count))
        self._past_first_step.add(self._mode)
        if eager is None:
            return None
        self.wanted.discard(self._mode)
        trace = _together([self._from_eager(eager.result()), *(one.trace for one in readings)])
        if readings:
            self._traced_function[self._mode] = self._functions[0]
        if self._mode == "train":
            callbacks = {key: each for one in readings for key, each in one.callbacks.items()}
            self._callbacks.watch(trace, callbacks, self._count_steps)
        return trace


def _together(parts: list[Trace]) -> Trace:
    """The trace of a step that is made of these parts."""
    largest = max(parts, key=lambda part: part.gpu_ops)
    return replace(
        largest,
        gpu_ops=sum(part.gpu_ops for part in parts),
        cpu_ops=sum(part.cpu_ops for part in parts),
        float64_ops=sum(part.float64_ops for part in parts),
        work=tuple(work for part in parts for work in part.work),
        unseen=next(filter(None, (part.unseen for part in parts)), None),
        not_counted=next(filter(None, map(_left_out, parts)), None),
    )


def _left_out(part: Trace) -> str | None:
    return part.not_counted or (part.unseen and "tf.functions")
