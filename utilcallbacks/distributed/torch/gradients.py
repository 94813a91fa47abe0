"""Times the end of each backward pass, where DDP and FSDP wait for the other ranks' gradients.

Their collectives start in C++ and overlap the backward pass. What they cost is the time from the
last gradient to the end of the pass, so only the last weight needs a hook. The first few steps
show which that is.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ...runtime import clock
from ...runtime.patches import Patches
from ..collective_timer import CollectiveTimer
from . import private

_STEPS_TO_LEARN = 6  # enough for several optimizers to have had their turns
# A hook that only launches a collective returns sooner than this. Some backends block instead.
_BLOCKS_S = 1e-4
_MAX_BLOCKING = 8


class Gradients:
    """Hooks on the weights that time the end of each backward pass. They change no gradient."""

    def __init__(self, timer: CollectiveTimer) -> None:
        self._timer = timer
        self._hooks: dict[int, list[Any]] = {}
        self._learning = True
        self._pass: int | None = None
        self._last_weights: set[int] = set()
        self._blocked: Counter[int] = Counter()
        self._latest: int | None = None  # the weight whose gradient came last, in this pass
        self._since: Any = None
        self._arrived_at = 0.0
        self._patches = Patches()
        self._patches.on_undo(partial(self._keep_hooks, set()))

    def attach(self, models: Sequence[Any]) -> None:
        modules = [model for model in models if isinstance(model, torch.nn.Module)]
        weights = {id(w): w for module in modules for w in module.parameters()}
        for index, weight in enumerate(weights.values()):
            plain = type(weight.data) is torch.Tensor and not torch.nn.parameter.is_lazy(weight)
            if plain and weight.requires_grad and weight.is_leaf:
                with torch.inference_mode(False), torch.enable_grad():  # a run may begin without
                    node = torch.autograd.graph.get_gradient_edge(weight).node
                # DDP's own hook, which was there first, runs between these two.
                arrive = partial(self._hook, self._gradient_arrived, index)
                self._hooks[index] = [
                    weight.register_post_accumulate_grad_hook(arrive),
                    node.register_hook(partial(self._hook, self._after_ddp_hook, index)),
                ]

    def counted_until(self, time: Any) -> None:
        """Skips a collective within the pass, which has been timed by itself."""
        if self._since is not None:
            self._since = time

    def close(self) -> None:
        self._patches.undo()

    def _hook(self, method: Any, index: int, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._timer.attempt(method, index)

    def _gradient_arrived(self, index: int) -> None:
        timer = self._timer
        number = private.backward_pass()
        if number != self._pass:  # a new one, or one within a checkpointed block
            private.after_backward(partial(timer.attempt, self._end))
            if self._pass is not None:
                timer.leave()
            timer.enter(True)
        self._pass = number
        self._latest = index
        self._since = timer.timestamp() if timer.timing else None
        self._arrived_at = clock.now()

    def _after_ddp_hook(self, index: int) -> None:
        if self._latest == index and (took := clock.now() - self._arrived_at) > _BLOCKS_S:
            if self._learning and self._timer.steps:  # DDP settles its buckets in the first
                self._blocked[index] += int(took / _BLOCKS_S)
            self._count()

    def _end(self) -> None:
        last = self._latest
        if last is None:
            return
        self._count()
        self._timer.leave()
        self._pass = self._latest = self._since = None
        if self._learning:
            self._last_weights.add(last)
            if self._timer.steps >= _STEPS_TO_LEARN:
                self._learning = False
                blocking = self._blocked.most_common(_MAX_BLOCKING)
                self._keep_hooks(self._last_weights | {index for index, _ in blocking})

    def _count(self) -> None:
        if self._since is not None:
            first, self._since = self._since, self._timer.timestamp()
            self._timer.count(first, self._since)

    def _keep_hooks(self, indices: set[int]) -> None:
        for index in self._hooks.keys() - indices:
            for hook in self._hooks.get(index, ()):
                hook.remove()
            self._hooks.pop(index, None)
