"""A GPU that is one timeline of queued kernels, as a framework's stream and a driver see it."""

import os
from collections import deque

from utilcallbacks.engines.base import DeviceStream
from utilcallbacks.hardware.backend import GpuBackend, GpuHandle, Memory
from utilcallbacks.records import environment
from utilcallbacks.records.gpus import Gpu

NAME = "Fake GPU"
TOTAL_BYTES = 16 << 30
DRIVER_PERIOD_S = 0.2
QUEUE_DEPTH = 16  # kernels; a launch waits for room


class FakeGpu(DeviceStream, GpuHandle):
    """An event is the time at which the GPU reaches it."""

    def __init__(self, clock):
        self._clock = clock
        self._queued_s = 0.0
        self._ends = deque([0.0] * QUEUE_DEPTH, maxlen=QUEUE_DEPTH)  # of the latest kernels
        self._published_s = 0.0
        self._history = deque(maxlen=20)
        clock.every(DRIVER_PERIOD_S, self._publish)

    def launch(self, seconds):
        self._clock.wait_until(self._ends[0])
        self._ends.append(self.record_event() + seconds)
        self._queued_s += seconds

    def synchronize(self):
        self._clock.wait_until(self.record_event())

    @property
    def busy_s(self):
        """The time for which kernels have run so far."""
        return self._queued_s - (self.record_event() - self._clock.now())

    # The stream.

    def record_event(self):
        return max(self._ends[-1], self._clock.now())

    def elapsed_s(self, first, last):
        return last - first if last <= self._clock.now() else None

    def is_idle(self):
        return self._ends[-1] <= self._clock.now()

    def idle_query(self):
        return self.is_idle

    # The driver.

    def describe(self, device):
        return Gpu(device, index=0, name=NAME, total_bytes=TOTAL_BYTES)

    def utilization_pct(self):
        return self._history[-1][1] if self._history else 0

    def utilization_history(self, max_age_s):
        return list(self._history)

    def memory(self):
        return Memory(used_bytes=1 << 30, total_bytes=TOTAL_BYTES)

    def memory_by_pid(self):
        return {os.getpid(): 1 << 30}

    def _publish(self):
        pct = 100 * (self.busy_s - self._published_s) / DRIVER_PERIOD_S
        self._published_s = self.busy_s
        self._history.append((self._clock.now(), round(pct)))


class FakeBackend(GpuBackend):
    def __init__(self, gpu):
        self._gpu = gpu

    def survey(self, machine):
        return environment.Machine("Linux", cards=(environment.ListedGpu(NAME),))

    def open(self, device):
        return self._gpu
