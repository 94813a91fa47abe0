"""Collects what the GPU's own ops say about speed: precision, and loops over samples."""

import math
from collections import defaultdict

import torch

from ....records.base import Site
from .events import Op
from .kinds import MATMULS

_MIN_BATCH = 8  # a shorter loop is as likely to be over heads or scales


class SpeedHints:
    """The speed hints of one step."""

    def __init__(self, batch_size: int | None) -> None:
        self.float64_ops = 0
        self.float32_matmul_flops = 0.0
        self.per_sample_loop: Site | None = None
        self.anomaly: Site | None = None
        self._batch_size = batch_size if batch_size and batch_size >= _MIN_BATCH else None
        self._samples: dict[Site, set[int]] = defaultdict(set)
        self._tensor_cores = _float32_uses_tensor_cores()

    def computed(self, op: Op) -> None:
        """Count a compute op on the device."""
        tensors = op.inputs or op.outputs
        self.float64_ops += any(t.dtype == torch.float64 and t.elements > 1 for t in tensors)
        if op.schema.name in MATMULS and not self._tensor_cores:
            factors = op.inputs[1:3] if "add" in op.schema.name else op.inputs[:2]
            if len(factors) == 2 and factors[0].dtype == torch.float32:
                left, right = factors
                self.float32_matmul_flops += 2.0 * left.elements * math.prod(right.shape[-1:])

    def takes_samples(self, op: Op) -> bool:
        """Whether a view of a device tensor picks samples out of the batch."""
        if op.schema.name not in ("select", "unbind") or self.per_sample_loop or not op.inputs:
            return False
        return op.arguments["dim"] == 0 and op.inputs[0].shape[:1] == (self._batch_size,)

    def took_samples(self, op: Op, site: Site) -> None:
        """Note the user's line for which `takes_samples` held."""
        if op.schema.name == "select":
            self._samples[site].add(op.arguments["index"])
        if op.schema.name == "unbind" or len(self._samples[site]) == self._batch_size:
            self.per_sample_loop = site


def _float32_uses_tensor_cores() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # where it exists, `allow_tf32` may raise
    return bool(matmul.allow_tf32) if precision is None else precision == "tf32"
