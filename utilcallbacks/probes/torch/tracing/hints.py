"""What the device's own ops say about speed and memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....records.base import Site

_MATMULS = frozenset({"mm", "addmm", "bmm", "baddbmm", "matmul", "linear"})
_LEAST_BATCH = 8  # a shorter loop is as likely to be over heads or scales
_LARGE_BYTES = 1 << 20
_MOST_PEAKS = 48  # readings in a step; the last third is kept for outputs larger than any before


class Hints:
    """Adds up one step."""

    def __init__(self, batch_size: int | None, on_peak: Callable[[], None]) -> None:
        self.float64_ops = 0
        self.float32_matmul_flops = 0.0
        self.per_sample_loop: Site | None = None
        self.anomaly: Site | None = None
        self._batch_size = batch_size if batch_size and batch_size >= _LEAST_BATCH else None
        self._samples: dict[Site, set[int]] = defaultdict(set)
        self._on_peak = on_peak
        self._peaks = 0
        self._largest = 0
        self._tensor_cores = _float32_uses_tensor_cores()

    def computed(self, op: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Count a compute op on the device."""
        if not outputs or outputs[0].is_nested:
            return
        result = outputs[0]
        elements, dtype = result.numel(), result.dtype
        self.float64_ops += dtype == torch.float64 and elements > 1
        if op in _MATMULS and dtype == torch.float32 and not self._tensor_cores:
            left = inputs[1] if op in ("addmm", "baddbmm") else inputs[0]
            self.float32_matmul_flops += 2.0 * elements * left.shape[-1]
        size = elements * dtype.itemsize
        if size >= _LARGE_BYTES and not any(result is tensor for tensor in inputs):
            spare = self._peaks < _MOST_PEAKS * 2 // 3 and size * 2 >= self._largest
            if spare or (size > self._largest and self._peaks < _MOST_PEAKS):
                self.peak()
            self._largest = max(size, self._largest)

    def peak(self) -> None:
        self._peaks += 1
        self._on_peak()

    def takes_samples(self, op: str, args: Sequence[Any]) -> bool:
        """Whether a view of a device tensor picks samples out of the batch."""
        if op not in ("select", "unbind") or self.per_sample_loop or args[0].is_nested:
            return False
        along_batch = len(args) < 2 or args[1] == 0
        return bool(along_batch and args[0].shape[0] == self._batch_size)

    def took_samples(self, op: str, args: Sequence[Any], site: Site) -> None:
        """Note the user's line for which `takes_samples` held."""
        if op == "select":
            self._samples[site].add(args[2])
        if op == "unbind" or len(self._samples[site]) == self._batch_size:
            self.per_sample_loop = site


def _float32_uses_tensor_cores() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # where it exists, `allow_tf32` may raise
    return bool(matmul.allow_tf32) if precision is None else precision == "tf32"
