"""Traces one torch step at a time, and asks for the few more that tell a habit from a one-off."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from ....records.base import Mode
from ....records.ops import Trace
from ...engine import Tracer
from ...sites import Sources
from . import early, private
from .callers import Callers
from .fallbacks import Fallbacks
from .follow_ups import FollowUps, Repeats
from .hints import Hints
from .holders import Memories, batch_parts
from .layers import Layers
from .recorder import MOST_EVENTS, Recorder
from .stacks import Stacks, current_caller
from .work import classify, merge

_MODES: tuple[Mode, ...] = ("train", "validation")
_MOST_OPTIMIZER_WAITS = 16  # follow-ups in a fit that wait for an optimizer to step
_TRIVIAL_SHARE = 0.02  # of the step: a library's CPU work below this cannot reach a warning

_NO_HOOK = "ops, as tracing would turn torch.compile off in this version of torch"
_FUSED = "ops that torch.compile fused"
_TOO_MANY = f"CPU ops and copies after the first {MOST_EVENTS:,} of a step"

_active = threading.Lock()  # tracing replaces functions that the whole process shares


class TorchTracer(Tracer):
    """Sees forward, backward and the optimizer through a dispatch mode."""

    def __init__(self, models: Sequence[Any], optimizers: Sequence[Any], sources: Sources) -> None:
        super().__init__()
        self._models, self._optimizers, self._sources = models, optimizers, sources
        self._callers = Callers(sources)
        heard = [work for model in models for work in early.take(model)]
        self._fallbacks = Fallbacks(partial(current_caller, models, sources), heard)
        self._follow_ups = {mode: FollowUps() for mode in _MODES}
        self._repeats = {mode: Repeats() for mode in _MODES}
        self._following: set[Mode] = set()
        self._stepped: set[int] = set()
        self._optimizer_waits = 0
        self._mode: Mode = "train"
        self._step: tuple[private.Watcher, Recorder] | None = None
        self._skipped = False

    def begin(self, mode: Mode, batch: object) -> bool:
        if self._step is not None or _active.locked() or private.is_capturing():
            self.wanted.add(mode)
            return False
        self._mode, self._skipped = mode, private.would_stop_compiling()
        if self._skipped:
            self.wanted.discard(mode)
            return True
        parts, layers = batch_parts(batch), Layers(self._models)
        size = next((part.shape[0] for part in parts if _has_rows(part)), None)
        recorder = Recorder(
            Stacks(self._sources, self._callers, layers),
            Memories(parts, layers, self._optimizers),
            Hints(size, self.on_peak),
            self._fallbacks.ops,
        )
        watcher = private.Watcher(recorder.record)
        if not _active.acquire(blocking=False):
            self.wanted.add(mode)
            return False
        self.wanted.discard(mode)
        self._step = watcher, recorder
        watcher.start()
        return True

    def end(self, failed: bool = False) -> Trace | None:
        mode, recorder = self._mode, self._stop()
        follow_up = mode in self._following
        self._following.discard(mode)
        if self._skipped:
            self._skipped = False
            return Trace(mode, unseen=_NO_HOOK)
        if recorder is None or failed:
            return None
        if recorder.error is not None:
            raise recorder.error
        launches, syncs = recorder.stacks.positions()
        self.launches |= launches
        self.syncs |= syncs
        found = classify(recorder.events)
        work = merge([*found.work, *self._repeats[mode].among(found.uploads, follow_up)])
        trivial = _TRIVIAL_SHARE * recorder.seconds
        keys: list[object] = [
            piece.key
            for piece in work
            if not piece.library or piece.seconds is None or piece.seconds >= trivial
        ]
        keys += [("upload", *up.work.key) for up in found.uploads if not up.work.library]
        unsettled = self._follow_ups[mode].after(keys, follow_up, bool(recorder.stepped))
        if self._awaits_optimizer(mode, recorder) or unsettled:
            self._following.add(mode)
            self.wanted.add(mode)
        fused = _FUSED if recorder.stacks.ran_inductor else None
        return Trace(
            mode,
            gpu_ops=recorder.gpu_ops - recorder.disguised_ops,
            cpu_ops=found.cpu_ops + recorder.disguised_ops,
            work=tuple(work),
            follow_up=follow_up,
            unseen=_TOO_MANY if len(recorder.events) >= MOST_EVENTS else fused,
            float64_ops=recorder.hints.float64_ops,
            float32_matmul_flops=recorder.hints.float32_matmul_flops,
            per_sample_loop=recorder.hints.per_sample_loop,
            anomaly=recorder.hints.anomaly,
        )

    def announced(self) -> list[Trace]:
        return self._fallbacks.take()

    def close(self) -> None:
        self._stop()
        self._fallbacks.close()
        self.wanted.clear()

    def _stop(self) -> Recorder | None:
        step, self._step = self._step, None
        if step is None:
            private.remove_stopped()
            return None
        try:
            step[0].stop()
        finally:
            _active.release()
        return step[1]

    def _awaits_optimizer(self, mode: Mode, recorder: Recorder) -> bool:
        """Alternating optimizers, and accumulation by hand, leave some work to other steps."""
        self._stepped |= recorder.stepped
        inner = (getattr(optimizer, "optimizer", optimizer) for optimizer in self._optimizers)
        seen = all(id(one) in self._stepped for one in inner if hasattr(one, "param_groups"))
        if mode != "train" or seen or self._optimizer_waits >= _MOST_OPTIMIZER_WAITS:
            return False
        self._optimizer_waits += 1
        return True


def _has_rows(part: Any) -> bool:
    return bool(part.ndim) and not getattr(part, "is_nested", False)
