"""Notices steps in which torch.compile compiled, or cuDNN tuned its kernels."""

from collections.abc import Callable

import torch

from ...records.base import Mode
from ...records.placement import Allocator
from ...records.setup import Compile
from .. import keras_model
from . import private
from .tracing.objects import batch_parts

_MAX_SHAPES = 10_000


class Compiles:
    """Asked after the first steps, and after each slow one."""

    def __init__(self, allocator: Callable[[], Allocator | None]) -> None:
        self._allocator = allocator
        self._graphs = private.compiled_graphs()
        self._frees: int | None = None
        self._latest: dict[Mode, list[tuple[int, ...]]] = {}
        self._tuned: set[object] = set()

    def since_last(self, mode: Mode, batch: object) -> Compile | None:
        before, self._graphs = self._graphs, private.compiled_graphs()
        compiled = self._graphs > before
        if not compiled and not torch.backends.cudnn.benchmark:
            return None
        with private.without_torch_function():
            dense = (part for part in batch_parts(batch) if not getattr(part, "is_nested", False))
            shapes = [tuple(part.shape) for part in dense]
        if not compiled and not self._has_tuned((mode, *shapes)):
            return None
        detail = keras_model.change(self._latest.get(mode), shapes)
        self._latest[mode] = shapes
        return Compile("torch-compile" if compiled else "cudnn-autotune", detail=detail)

    def _has_tuned(self, shapes: object) -> bool:
        """A new shape may reach no convolution. Tuning also gives workspaces back to the driver."""
        if shapes in self._tuned:
            return False
        if len(self._tuned) < _MAX_SHAPES:
            self._tuned.add(shapes)
        now = self._allocator()
        before, self._frees = self._frees, now.device_frees if now else None
        return before is not None and (self._frees or 0) > before
