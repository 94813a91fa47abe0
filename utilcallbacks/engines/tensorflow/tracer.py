"""Finds where TensorFlow placed the ops of a step."""

import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from typing_extensions import override

from ...records.base import Mode
from ...records.events import Task
from ...records.ops import Trace
from ...records.placement import Placement
from ...runtime.sites import Sources
from ...runtime.weak import WeakKeys
from ..keras_model import GraphTracer, LayerNames
from . import placed, private
from .devices import any_accelerator, is_cpu
from .eager import EagerWatch
from .functions import step_functions
from .work import Explainer, works_on_text

# A function's placement never changes, and asking again takes seconds on a large model.
_CACHED_TRACES: WeakKeys[dict[str, Trace]] = WeakKeys()
# A profile covers a few steps. One that is still on after this many steps may never end.
_MAX_DEFERRED_STEPS = 50
_TENSORBOARD_RECORDING = "ops, while TensorBoard was recording a trace"


class StepTracer(GraphTracer):
    """Reads a step's graph once, and watches each eager step that it is given."""

    def __init__(
        self, model: Any, task: Task, sources: Sources, placement: Callable[[], Placement | None]
    ) -> None:
        super().__init__(model, task, sources, placement)
        self._functions: list[Any] = []
        self._collecting = False
        self._eager: EagerWatch | None = None
        self._deferred_steps = 0
        self._announced: list[Trace] = []

    @override
    def begin(self, mode: Mode, batch: object) -> bool:
        if not any_accelerator():
            self.wanted.clear()
            return False
        self._mode = mode
        self._functions = (
            []
            if tf.config.functions_run_eagerly()
            else step_functions(self._model, self._task, mode)
        )
        if not self._functions:
            self._eager = EagerWatch(LayerNames(self._model), self._sources)
            return True
        if self._traced_function.get(mode) is self._functions[0]:
            return False
        if self._cached_trace() is None and not self._uses_xla() and private.can_collect_graphs():
            if private.user_collects_graphs():
                self._defer()
                return False
            private.collect_graphs()
            self._collecting = True
        return True

    def _defer(self) -> None:
        """Count a step lost to TensorBoard's trace, and report the ops as unseen after many."""
        self._deferred_steps += 1
        if self._deferred_steps == _MAX_DEFERRED_STEPS:
            self._announced.append(Trace(self._mode, unseen=_TENSORBOARD_RECORDING))

    @override
    def announced(self) -> list[Trace]:
        traces, self._announced = self._announced, []
        return traces

    @override
    def end(self, failed: bool = False) -> Trace | None:
        eager = self._eager
        collected = self._stop()
        if failed:  # it stays wanted: running out of data is a failure too
            return None
        self.wanted.discard(self._mode)
        if eager:
            return self._trace(eager.result())
        self._traced_function[self._mode] = self._functions[0]
        trace = self._cached_trace() or self._from_graph(collected)
        if trace:
            _CACHED_TRACES.setdefault(self._functions[0], {})[private.device_scope()] = trace
        return trace

    @override
    def close(self) -> None:
        self._stop()
        if self._deferred_steps and "train" not in self._traced_function:
            self._announced.append(Trace("train", unseen=_TENSORBOARD_RECORDING))

    def _stop(self) -> list[Any] | None:
        """Stop watching and collecting, and return any collected graphs.

        Each part is forgotten only once it is undone, as an interrupt may come in between.
        """
        if self._eager:
            self._eager.stop()
        self._eager = None
        collected = private.collected_graphs() if self._collecting else None
        self._collecting = False
        return collected

    def _cached_trace(self) -> Trace | None:
        return _CACHED_TRACES.get(self._functions[0], {}).get(private.device_scope())

    def _uses_xla(self) -> bool:
        return any(map(private.uses_xla, self._functions))

    def _from_graph(self, collected: list[Any] | None) -> Trace | None:
        """Read the step's placement from XLA's graph, from the collected graphs, or by a probe."""
        placement = self._placement()
        if placement and not placement.gpu_bytes:
            return None  # the model has turned out to be on the CPU, which is one finding
        traced = [(f, traces) for f in self._functions if (traces := private.traces(f))]
        if xla := next((traces for f, traces in traced if private.uses_xla(f)), None):
            # It is one program, which XLA refuses to make if an op or a variable is elsewhere.
            whole = placed.StepOps()
            whole.compiled(xla[-1].graph)
            return self._trace(whole)
        if not traced:
            return Trace(self._mode, unseen="ops, as the step did not call Keras's own function")
        if collected is None:
            return self._trace(None)
        names = LayerNames(self._model)
        step_ops = placed.read(collected, [traces[-1] for _, traces in traced], names)
        if step_ops is None:  # this was not the function's first call
            step = min((traces for _, traces in traced), key=_takes_iterator)
            step_ops = placed.probe(max(reversed(step), key=_known_shapes), names)
        return self._trace(step_ops)

    def _trace(self, step_ops: placed.StepOps | None) -> Trace:
        """Explain a step's host ops. None stands for ops that TensorFlow did not show."""
        if step_ops is None:
            return Trace(self._mode, unseen="ops, as this TensorFlow does not show their places")
        placement = self._placement()
        scope = self._sources.site_of(sys._getframe()) if is_cpu(private.device_scope()) else None
        explainer = Explainer(self._sources, placement.strays if placement else (), scope)
        cpu_ops, work = explainer.work(step_ops.host)
        has_text_ops = any(map(works_on_text, step_ops.host))
        return Trace(
            self._mode,
            gpu_ops=step_ops.gpu_ops,
            cpu_ops=cpu_ops,
            work=work + explainer.transfers(step_ops.reads),
            static=True,
            unseen=step_ops.unseen,
            not_counted=step_ops.not_counted or ("text ops" if has_text_ops else None),
            float64_ops=step_ops.float64_ops,
        )


def _inputs(trace: Any) -> list[Any]:
    return list(tf.nest.flatten(trace.structured_input_signature))


def _takes_iterator(traces: list[Any]) -> bool:
    """Whether the function is the loop of `steps_per_execution`, not the step inside it."""
    return any("Iterator" in type(spec).__name__ for spec in _inputs(traces[-1]))


def _known_shapes(trace: Any) -> int:
    """Count the inputs of a concrete function whose shapes are fully known."""
    specs = (spec for spec in _inputs(trace) if isinstance(spec, tf.TensorSpec))
    return sum(spec.shape.is_fully_defined() for spec in specs)
