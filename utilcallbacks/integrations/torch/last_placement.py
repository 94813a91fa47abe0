"""Tells where a script's model was, for a script in which no loop is found."""

from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from ...engines.torch.private import without_torch_function
from ...records.units import amount, percent
from ...runtime.guard import Guard, Part
from ...runtime.patches import Patches
from .search import weights_in

# A script calls one of these on a model that it is about to use.
_PREPARATIONS = ("to", "cuda", "eval")


class LastPlacement:
    """Counts a model's weights on each device whenever the script prepares it.

    It keeps the counts of the largest model, as by the script's end that is often gone.
    """

    def __init__(self) -> None:
        self._name = ""
        self._weights: Counter[str] = Counter()  # by device
        self._guard = Guard()
        self._patches = Patches()
        self._has_stopped = False

    def attach(self) -> None:
        for name in _PREPARATIONS:
            self._patches.assign(
                torch.nn.Module, name, self._noting(getattr(torch.nn.Module, name))
            )

    def stop(self) -> None:
        """A monitor has begun, which reads the placement itself.

        The wrappers stay: a compiled function that has called one would be compiled again.
        """
        self._has_stopped = True

    def sentence(self) -> str | None:
        total = self._weights.total()
        shares = ", ".join(
            f"{percent(100 * count / total)} on {device}"
            for device, count in self._weights.most_common()
        )
        return f"{self._name} had {amount(total)} weights: {shares}." if total else None

    def _noting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def noting(module: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(module, *args, **kwargs)
            if not (torch.compiler.is_compiling() or self._has_stopped):
                self._guard.run(Part.PLACEMENT, self._note, module)
            return result

        return noting

    def _note(self, model: Any) -> None:
        weights: Counter[str] = Counter()
        with without_torch_function():
            for weight in weights_in(model):
                weights[str(weight.device)] += weight.numel()
        if _rank(weights) >= _rank(self._weights):
            self._name = type(model).__name__
            self._weights = weights


def _rank(weights: Counter[str]) -> tuple[int, int]:
    """Of two readings of a size, the one with more on a GPU counts: scripts move back to save."""
    return weights.total() - weights["meta"], -weights["cpu"]
