"""Finds where TensorFlow placed the ops of a step."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
from msgspec.structs import replace
from typing_extensions import override

from ...records.base import Mode, Site
from ...records.events import Task
from ...records.ops import Trace
from ...records.placement import Placement
from ...runtime.patches import Patches
from ...runtime.sites import Sources
from ...runtime.weak import WeakKeys
from ..keras_model import CallbackTimer, CallsPerStep, GraphTracer, LayerNames
from . import by_design, launches, placed, private, times
from .devices import any_accelerator, is_cpu
from .eager import EagerWatch
from .functions import step_functions
from .loops import Loops
from .work import Explainer, Piece, works_on_text


class _Reading(NamedTuple):
    """What was read from a step. It holds no graph, and so keeps no model alive."""

    trace: Trace
    callbacks: dict[object, CallsPerStep]  # by the key of their work
    shapes: tuple[Any, ...] = ()  # of the batch that its ops were timed on

    def repeated(self, times: int) -> "_Reading":
        """The reading of a step that calls this function so many times."""
        trace = self.trace
        work = (replace(each, seconds=each.seconds and times * each.seconds) for each in trace.work)
        trace = replace(
            trace, gpu_ops=times * trace.gpu_ops, cpu_ops=times * trace.cpu_ops, work=tuple(work)
        )
        callbacks: dict[object, CallsPerStep] = {
            key: {token: count and times * count for token, count in calls.items()}
            for key, calls in self.callbacks.items()
        }
        return _Reading(trace, callbacks, self.shapes)


# A function's placement never changes, and asking again takes seconds on a large model.
_READINGS: WeakKeys[dict[str, _Reading]] = WeakKeys()
# Work that is on the CPU by design counts in the share of ops from this time a step.
_MIN_COUNTED_S = 0.001
# A profile covers a few steps. One that is still on after this many steps may never end.
_MAX_DEFERRED_STEPS = 50
_TENSORBOARD_RECORDING = "ops, while TensorBoard was recording a trace"
_NOT_SHOWN = "ops, as this TensorFlow does not show their places"
_NOT_CALLED = "ops, as the step did not call Keras's own function"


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
        self._batch: list[Any] = []  # the tensors that the step's function is called with
        self._patches = Patches()
        self._callbacks = CallbackTimer(private.wrap_callbacks)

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
        if self._cached() is None and not self._uses_xla() and private.can_collect_graphs():
            if private.user_collects_graphs():
                self._defer()
                return False
            private.collect_graphs()
            self._collecting = True
        for function in self._functions:
            private.watch_arguments(function, self._keep_batch, self._patches)
        return True

    def _keep_batch(self, arguments: Any) -> None:
        """Keep a call's tensors, unless the function reads its batches from an iterator."""
        if tf.executing_eagerly() and not _has_iterator(arguments):
            leaves = tf.nest.flatten(arguments, expand_composites=True)
            self._batch = [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]

    def _defer(self) -> None:
        """Count a step lost to TensorBoard's trace, and report the ops as unseen after many."""
        self._deferred_steps += 1
        if self._deferred_steps == _MAX_DEFERRED_STEPS:
            self._announced.append(Trace(self._mode, unseen=_TENSORBOARD_RECORDING))

    @override
    def announced(self) -> list[Trace]:
        traces, self._announced = self._announced, []
        return traces + self._callbacks.timed_traces()

    @override
    def end(self, failed: bool = False) -> Trace | None:
        eager = self._eager
        batch = self._batch
        collected = self._stop()
        if failed:  # it stays wanted: running out of data is a failure too
            return None
        self.wanted.discard(self._mode)
        if eager:
            return self._from_eager(eager.result())
        self._traced_function[self._mode] = self._functions[0]
        reading = self._read_function(collected, batch)
        if reading is None:
            return None
        trace = replace(reading.trace, steps_per_execution=self._steps_per_execution)
        if self._mode == "train":
            self._callbacks.watch(trace, reading.callbacks, self._count_steps)
        return trace

    def _read_function(self, collected: list[Any] | None, batch: list[Any]) -> _Reading | None:
        """Read the step's function, unless that has been done."""
        reading = self._cached() or self._from_graph(collected, batch)
        if reading is None:
            return None
        _READINGS.setdefault(self._functions[0], {})[private.device_scope()] = reading
        if reading.shapes == _shapes(batch):
            return reading
        # An earlier run's times do not hold for this batch.
        untimed = tuple(replace(work, seconds=None) for work in reading.trace.work)
        return reading._replace(trace=replace(reading.trace, work=untimed))

    def _count_steps(self, add: Callable[[int], None], patches: Patches) -> None:
        """Give `add` the steps of each call of the training function, until `patches` is undone."""

        def on_call(arguments: Any) -> None:
            if tf.executing_eagerly():
                add(self._steps_per_execution if _has_iterator(arguments) else 1)

        for function in self._functions:
            private.watch_arguments(function, on_call, patches)

    @override
    def close(self) -> None:
        self._stop()
        self._callbacks.stop()
        if self._deferred_steps and "train" not in self._traced_function:
            self._announced.append(Trace("train", unseen=_TENSORBOARD_RECORDING))

    def _stop(self) -> list[Any] | None:
        """Stop watching and collecting, and return any collected graphs.

        Each part is forgotten only once it is undone, as an interrupt may come in between.
        """
        if self._eager:
            self._eager.stop()
        self._eager = None
        self._patches.undo()
        self._batch = []
        collected = private.collected_graphs() if self._collecting else None
        self._collecting = False
        return collected

    def _cached(self) -> _Reading | None:
        return _READINGS.get(self._functions[0], {}).get(private.device_scope())

    def _uses_xla(self) -> bool:
        return any(map(private.uses_xla, self._functions))

    def _from_eager(self, step_ops: placed.StepOps | None) -> Trace:
        """Only the callbacks of an eager step are timed: an op's own time is lost in Python's."""
        if step_ops is None:
            return Trace(self._mode, unseen=_NOT_SHOWN)
        pieces = self._pieces(step_ops)
        seconds = [round(sum(op.seconds for op in piece.ops), 6) or None for piece in pieces]
        return self._trace(step_ops, pieces, seconds, keeps_untimed=False)

    def _from_graph(self, collected: list[Any] | None, batch: list[Any]) -> _Reading | None:
        """Read the step's placement from XLA's graph, from the collected graphs, or by a probe."""
        placement = self._placement()
        if placement and not placement.gpu_bytes:
            return None  # the model has turned out to be on the CPU, which is one finding
        traced = [(f, traces) for f in self._functions if (traces := private.traces(f))]
        if xla := next((traces for f, traces in traced if private.uses_xla(f)), None):
            # It is one program, which XLA refuses to make if an op or a variable is elsewhere.
            whole = placed.StepOps()
            whole.compiled(xla[-1].graph)
            return self._reading(whole, xla[-1], Loops(xla[-1].graph), batch)
        if not traced:
            return _Reading(Trace(self._mode, unseen=_NOT_CALLED), {})
        if collected is None:
            return _Reading(Trace(self._mode, unseen=_NOT_SHOWN), {})
        names = LayerNames(self._model)
        steps = min((traces for _, traces in traced), key=_takes_iterator)
        step = steps[-1]
        loops = Loops(step.graph)
        step_ops = placed.read(collected, [traces[-1] for _, traces in traced], names, loops)
        if step_ops is None:  # this was not the function's first call
            step = max(reversed(steps), key=lambda each: (_takes(each, batch), _known_shapes(each)))
            loops = Loops(step.graph)
            step_ops = placed.probe(step, names, loops)
        if step_ops is None:
            return _Reading(Trace(self._mode, unseen=_NOT_SHOWN), {})
        return self._reading(step_ops, step, loops, batch)

    def _reading(
        self, step_ops: placed.StepOps, step: Any, loops: Loops, batch: list[Any]
    ) -> _Reading:
        """Explain and time a graph's host ops, and say where its GPU ops come from."""
        pieces = self._pieces(step_ops)
        timer = times.HostTimer(step, batch if _takes(step, batch) else [])
        # Costs are those of training steps.
        seconds = [timer.seconds(piece.ops) if self._mode == "train" else None for piece in pieces]
        lines = self._sample_loops(loops)
        launched = step_ops.launched
        trace = replace(
            self._trace(step_ops, pieces, seconds, keeps_untimed=self._mode == "train"),
            per_sample_loop=next(iter(lines.values()), None),
            launches=None if launched is None else launches.largest(launched, self._sources, lines),
        )
        calls = {piece.work.key: times.calls_per_step(piece.ops) for piece in pieces}
        return _Reading(trace, {key: each for key, each in calls.items() if each}, _shapes(batch))

    def _sample_loops(self, loops: Loops) -> dict[str | None, Site]:
        """Return the user's first line that takes the batch apart, in each layer that has one."""
        names = LayerNames(self._model)
        lines: dict[str | None, Site] = {}
        for loop in loops.over_samples():
            scopes = "/".join(op.name for op in (*loop.callers, loop.op)).split("/")[:-1]
            if line := launches.user_line(loop, self._sources):
                lines.setdefault(names.in_scope(scopes), line)
        return lines

    def _pieces(self, step_ops: placed.StepOps) -> list[Piece]:
        pieces, rest = by_design.split(step_ops.host, LayerNames(self._model), self._sources)
        return pieces + self._explainer().work(rest)

    def _explainer(self) -> Explainer:
        placement = self._placement()
        scope = self._sources.site_of(sys._getframe()) if is_cpu(private.device_scope()) else None
        return Explainer(self._sources, placement.strays if placement else (), scope)

    def _trace(
        self,
        step_ops: placed.StepOps,
        pieces: list[Piece],
        seconds: list[float | None],
        keeps_untimed: bool,
    ) -> Trace:
        """Sum up a step, given each piece's time.

        Work by design that has no time is left out, unless `keeps_untimed`.
        """
        work = list(self._explainer().transfers(step_ops.reads)) if step_ops.reads else []
        cpu_ops = 0
        not_counted = step_ops.not_counted
        for piece, own_s in zip(pieces, seconds, strict=True):
            is_by_design = piece.work.matters_only_if_costly
            if own_s is not None or keeps_untimed or not is_by_design:
                work.append(replace(piece.work, seconds=own_s, in_branch=piece.in_branch))
            if not is_by_design or (own_s or 0) >= _MIN_COUNTED_S:
                cpu_ops += piece.computing_ops
            elif any(map(works_on_text, piece.ops)):
                not_counted = not_counted or "text ops"
        return Trace(
            self._mode,
            gpu_ops=step_ops.gpu_ops,
            cpu_ops=cpu_ops,
            work=tuple(work),
            static=True,
            unseen=step_ops.unseen,
            not_counted=not_counted,
            float64_ops=step_ops.float64_ops,
        )


def _has_iterator(arguments: Any) -> bool:
    return any("Iterator" in type(each).__name__ for each in arguments[0])


def _shapes(batch: list[Any]) -> tuple[Any, ...]:
    return tuple(tuple(tensor.shape) for tensor in batch)


def _takes(trace: Any, batch: list[Any]) -> bool:
    """Whether a concrete function can be called with these tensors."""
    inputs = trace.graph.inputs[: len(trace.graph.inputs) - len(trace.captured_inputs)]
    return len(inputs) == len(batch) and all(
        own.dtype == given.dtype and own.shape.is_compatible_with(given.shape)
        for own, given in zip(inputs, batch, strict=True)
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
