"""Traces one torch step at a time, and asks for the few more that tell a habit from a one-off."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ....records.base import Mode
from ....records.ops import HostWork, Trace
from ....runtime import clock
from ....runtime.sites import Sources
from ...base import Tracer
from ..private import compiled_graphs
from . import early, private
from .callers import Callers
from .calls import Calls, current_caller
from .fallbacks import Fallbacks
from .follow_ups import FollowUps, Repeats
from .hints import Hints
from .holders import Holders
from .layers import layers_of
from .look import COMPILED, TOO_LONG, Look
from .objects import batch_parts, is_array
from .places import Places
from .profiler import OtherProfilers
from .recorder import MOST_EVENTS, Recorder
from .work import Classified, classify, merge

_MODES: tuple[Mode, ...] = ("train", "validation")
_MAX_OPTIMIZER_WAITS = 16  # follow-ups in a fit that wait for an optimizer to step
_TRIVIAL_SHARE = 0.02  # of the step: a library's CPU work below this cannot reach a warning
REST_SECONDS = 300.0  # after a look that ran out of time, before any but a follow-up

_FUSED = "ops that torch.compile fused"
_TOO_MANY = f"CPU ops and copies after the first {MOST_EVENTS:,} of a step"
_TOO_LARGE = "some of the CPU data that the model keeps, as tracing has a limit of time"
_THEIR_PROFILER = "most ops while your own profiler ran, as torch allows one at a time"


class _Step(NamedTuple):
    """The step that is being traced."""

    mode: Mode
    look: Look
    calls: Calls
    holders: Holders
    hints: Hints
    has_profiler: bool
    graphs: int  # how many had been compiled when it began


class TorchTracer(Tracer):
    """Sees forward, backward and the optimizer. `devices` gives those that the model trains on."""

    needs_gpu_memory = True
    follows_schedule = True

    def __init__(
        self,
        models: Sequence[Any],
        optimizers: Sequence[Any],
        sources: Sources,
        devices: Callable[[], Sequence[Any]] = tuple,
    ) -> None:
        super().__init__()
        self._models = models
        self._optimizers = optimizers
        self._sources = sources
        self._devices = devices
        self._callers = Callers(sources)
        heard = [work for model in models for work in early.take(model)]
        self._fallbacks = Fallbacks(partial(current_caller, models, sources), heard)
        self._other_profilers = OtherProfilers()
        self._follow_ups = {mode: FollowUps() for mode in _MODES}
        self._repeats = {mode: Repeats() for mode in _MODES}
        self._following: set[Mode] = set()
        self._stepped: set[int] = set()
        self._optimizer_waits = 0
        self._step: _Step | None = None
        self._has_compiled = False  # in a traced step
        self._has_validated = False
        self._rests_until = 0.0

    def begin(self, mode: Mode, batch: object) -> bool:
        rests = clock.now() < self._rests_until and mode not in self._following
        if self._has_compiled or rests:
            self.wanted.discard(mode)
            return False
        self.wanted.add(mode)
        if self._step or Look.is_under_way() or private.is_capturing() or private.in_backward():
            return False
        if mode == "validation" and self._may_compile_for_validation():
            return False
        step = self._new_step(mode, batch)
        if not step.look.claim():
            return False
        self.wanted.discard(mode)
        self._step = step
        step.look.start(self._devices() if mode == "train" else ())
        return True

    def end(self, failed: bool = False) -> Trace | None:
        step = self._stop(failed)
        if step is None:
            return None
        follow_up = step.mode in self._following
        self._following.discard(step.mode)
        # Whatever the cause was, it may have been the look, and would then come with each.
        self._has_compiled |= step.look.unseen == COMPILED or compiled_graphs() > step.graphs
        if failed:
            return None
        if step.look.error is not None:
            raise step.look.error
        if step.look.unseen == TOO_LONG:
            self._rests_until = clock.now() + REST_SECONDS
        return self._trace(step, follow_up)

    def announced(self) -> list[Trace]:
        return self._fallbacks.take()

    def close(self) -> None:
        try:
            self._stop(failed=True)
        finally:
            self._fallbacks.close()
            self.wanted.clear()

    def _may_compile_for_validation(self) -> bool:
        """A compiled model compiles again in its first validation step, which would end tracing."""
        is_first = not self._has_validated
        self._has_validated = True
        return is_first and compiled_graphs() > 0

    def _new_step(self, mode: Mode, batch: object) -> _Step:
        parts = batch_parts(batch)
        layers = layers_of(self._models)
        holders = Holders(parts, layers, self._optimizers)
        calls = Calls(self._sources, layers, holders)
        has_profiler = not self._other_profilers.are_open()
        look = Look(self._sources, calls, self.on_peak, has_profiler)
        hints = Hints(_batch_size(parts))
        return _Step(mode, look, calls, holders, hints, has_profiler, compiled_graphs())

    def _stop(self, failed: bool) -> _Step | None:
        step, self._step = self._step, None
        if step is not None and step.look.thread is not threading.current_thread():
            step.look.abandon()
            return None
        if step is not None:
            step.look.finish(failed)
        return step

    def _trace(self, step: _Step, follow_up: bool) -> Trace:
        mode = step.mode
        look = step.look
        hints = step.hints
        places = Places(look.timelines, threading.get_ident(), self._callers)
        anomaly_from = step.calls.anomaly_from
        recorder = Recorder(places, step.holders, hints, self._fallbacks.ops, anomaly_from)
        recorder.record(look.ops)
        launches, syncs = places.positions()
        self.launches |= launches
        self.syncs |= syncs
        found = classify(recorder.events)
        if not step.has_profiler:
            found = _certain_without_profiler(found)
        work = merge([*found.work, *self._repeats[mode].among(found.uploads, follow_up)])
        if self._needs_follow_up(step, work, found, recorder.seconds, follow_up):
            self._following.add(mode)
            self.wanted.add(mode)
        return Trace(
            mode,
            gpu_ops=recorder.gpu_ops - recorder.disguised_ops if step.has_profiler else 0,
            cpu_ops=found.cpu_ops + recorder.disguised_ops if step.has_profiler else 0,
            work=tuple(work),
            follow_up=follow_up,
            unseen=self._unseen(step, recorder),
            float64_ops=hints.float64_ops,
            float32_matmul_flops=hints.float32_matmul_flops,
            per_sample_loop=hints.per_sample_loop,
            anomaly=hints.anomaly,
        )

    def _unseen(self, step: _Step, recorder: Recorder) -> str | None:
        if self._has_compiled:
            return COMPILED
        if not step.has_profiler:
            return _THEIR_PROFILER
        if step.look.unseen:
            return step.look.unseen
        if len(recorder.events) >= MOST_EVENTS:
            return _TOO_MANY
        if step.holders.out_of_time:
            return _TOO_LARGE
        files = {function.code.co_filename for function in step.calls.functions.values()}
        return _FUSED if any("torchinductor" in file for file in files) else None

    def _needs_follow_up(
        self, step: _Step, work: list[HostWork], found: Classified, seconds: float, follow_up: bool
    ) -> bool:
        trivial = _TRIVIAL_SHARE * seconds
        keys: list[object] = [
            piece.key
            for piece in work
            if not piece.library or piece.seconds is None or piece.seconds >= trivial
        ]
        keys += [("upload", *up.work.key) for up in found.uploads if not up.work.library]
        whole = step.has_profiler and step.look.unseen is None
        updated = bool(step.calls.stepped)
        unsettled = self._follow_ups[step.mode].after(keys, follow_up, updated)
        return (whole and self._awaits_optimizer(step)) or unsettled

    def _awaits_optimizer(self, step: _Step) -> bool:
        """Alternating optimizers, and accumulation by hand, leave some work to other steps."""
        self._stepped |= step.calls.stepped
        inner = (getattr(optimizer, "optimizer", optimizer) for optimizer in self._optimizers)
        seen = all(id(one) in self._stepped for one in inner if hasattr(one, "param_groups"))
        if step.mode != "train" or seen or self._optimizer_waits >= _MAX_OPTIMIZER_WAITS:
            return False
        self._optimizer_waits += 1
        return True


def _certain_without_profiler(found: Classified) -> Classified:
    """What follows a download is not seen, unless the same line computes on the copy."""
    work = [
        piece
        for piece in found.work
        if (piece.code == "cpu-op" and piece.from_gpu) or piece.cause == "explicit"
    ]
    return Classified(work, [], 0)


def _batch_size(parts: Sequence[Any]) -> int | None:
    with private.unobserved():
        dense = (part for part in parts if is_array(part) or not part.is_nested)
        return next((part.shape[0] for part in dense if part.ndim), None)
