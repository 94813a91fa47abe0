"""How much of the chip works: SM and tensor-core activity, on Hopper and later."""

import math
from typing import Any

import pynvml

from ...runtime import clock
from ..backend import Activity
from .nvml import Nvml

_MIN_WINDOW_S = 0.5  # over 0.1 s or less the driver succeeds, with zeros


class ChipActivity:
    """Reads NVML's GPU performance metrics (GPM), which compare two successive snapshots."""

    def __init__(self, nvml: Nvml, handle: Any) -> None:
        self._nvml = nvml
        self._handle = handle
        self._snapshots: list[Any] = []
        self._taken_at: float | None = None
        self._latest = Activity()
        support = nvml.call("nvmlGpmQueryDeviceSupport", handle)
        if support and support.isSupportedDevice:
            allocated = (nvml.call("nvmlGpmSampleAlloc") for _ in range(2))
            self._snapshots = [snapshot for snapshot in allocated if snapshot is not None]

    def read(self) -> Activity:
        """The activity between the last two snapshots. A new one is taken if it is due."""
        now = clock.now()
        if len(self._snapshots) < 2 or now - (self._taken_at or -math.inf) < _MIN_WINDOW_S:
            return self._latest
        self._snapshots.reverse()
        self._nvml.call("nvmlGpmSampleGet", self._handle, self._snapshots[1])
        taken = self._nvml.error is None
        self._latest = self._compare() if taken and self._taken_at else Activity()
        self._taken_at = now if taken else None
        return self._latest

    def close(self) -> None:
        while self._snapshots:
            self._nvml.call("nvmlGpmSampleFree", self._snapshots.pop())

    def _compare(self) -> Activity:
        query = pynvml.c_nvmlGpmMetricsGet_t()
        query.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        query.numMetrics = 2
        query.sample1, query.sample2 = self._snapshots
        query.metrics[0].metricId = pynvml.NVML_GPM_METRIC_SM_UTIL
        query.metrics[1].metricId = pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL
        if self._nvml.call("nvmlGpmMetricsGet", query) is None:
            return Activity()
        sm, tensor = (
            metric.value if metric.nvmlReturn == 0 and 0 <= metric.value <= 100 else None
            for metric in query.metrics[:2]
        )
        return Activity(sm_pct=sm, tensor_pct=tensor)
