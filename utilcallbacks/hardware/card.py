"""Reads one card. Only the sampler's thread calls the driver; results wait in queues."""

import math
import time
from collections import deque
from typing import Any, NamedTuple

import pynvml
from msgspec.structs import replace

from ..records.gpus import Gpu
from ..records.placement import Device
from ..runtime import clock
from . import identity
from .activity import ChipActivity
from .neighbours import Neighbours, read_neighbours
from .nvml import NOT_SUPPORTED, Nvml
from .utilization import Utilization

# Hardware slowdown, software and hardware thermal slowdown, power brake. A power cap is normal.
ABNORMAL_CLOCK_REASONS = 0x8 | 0x20 | 0x40 | 0x80

# Memory is read at each interval for this long, and then at every fifth.
CLOSELY_FOR_S = 10.0
LATER_GAPS = 5
# These calls are slow, and hold up the training thread's allocations while they run.
_HISTORY_EVERY_S = 1.0
_PROCESSES_EVERY_S = 2.0
_EARLY_LOOKS = 6
_FAILURES_TO_REPORT = 3  # in a row; NVML's "unknown error" may pass
_MAX_READINGS = 3000


class Reading(NamedTuple):
    """One tick of the sampler. None is a figure that was not read."""

    at: float
    seconds: float  # since the tick before
    used_bytes: int | None
    throttle_reasons: int
    clock_mhz: int | None
    temperature_c: int | None
    power_w: float | None
    sm_active_pct: float | None
    tensor_active_pct: float | None
    neighbours: Neighbours | None


class GpuReader:
    """Create and `read` it on the sampler's thread."""

    def __init__(self, nvml: Nvml, device: Device, interval: float, detailed: bool) -> None:
        self.utilization = Utilization(interval)
        self.readings: deque[Reading] = deque(maxlen=_MAX_READINGS)
        self.latest: Reading | None = None
        self._nvml = nvml
        self._detailed = detailed
        self._handle = None
        guessed = False
        if nvml.init_error is None:
            self._handle, guessed = identity.find(nvml, device)
        self._failures = {"utilization": _FAILURES_TO_REPORT, "memory": _FAILURES_TO_REPORT}
        self._history_at = self._processes_at = -math.inf
        self._history_stamp = self._looks = self._reads = 0
        self._closely_until = clock.now() + CLOSELY_FOR_S
        self._state: tuple[int | None, int] = (None, 0)
        self._state_moved = True
        self._neighbours: Neighbours | None = None
        self._nonzero_seen = self._polled = False
        self.card = Gpu(device) if self._handle is None else self._describe(device, guessed)
        known = self._handle is not None
        self._activity = ChipActivity(nvml, self._handle) if detailed and known else None

    def read(self, in_step: bool) -> None:
        """Take one reading. `in_step` says that the driver has only just published one."""
        if self._handle is None:
            return
        self._read_utilization(in_step)
        used, reasons = self._read_state()
        clock_mhz = temperature = power = None
        if reasons or self._detailed:
            clock_mhz = _plausible(self._get("ClockInfo", pynvml.NVML_CLOCK_SM), 20_000)
            temperature = _plausible(self._get("Temperature", pynvml.NVML_TEMPERATURE_GPU), 150)
        if self._detailed:
            power = _plausible(self._get("PowerUsage"), 10_000_000)
        now = clock.now()
        # A first look at a shared card may come before the driver has sampled any process.
        early = self._neighbours and self._neighbours.strangers and self._looks < _EARLY_LOOKS
        if now - self._processes_at >= _PROCESSES_EVERY_S / (_EARLY_LOOKS if early else 1):
            self._processes_at = now
            self._looks = self._looks + 1
            self._neighbours = read_neighbours(self._nvml, self._handle)
            if self._neighbours and not self.card.listed:
                self.card = replace(self.card, listed=self._neighbours.listed)
        self.latest = Reading(
            now,
            now - self.latest.at if self.latest else 0,
            used,
            reasons,
            clock_mhz,
            temperature,
            None if power is None else power / 1000,
            *(self._activity.read() if self._activity else (None, None)),
            self._neighbours,
        )
        self.readings.append(self.latest)

    def close(self) -> None:
        if self._activity:
            self._activity.close()

    def _get(self, what: str, *args: Any, **kwargs: Any) -> Any:
        return self._nvml.call(f"nvmlDeviceGet{what}", self._handle, *args, **kwargs)

    def _describe(self, device: Device, guessed: bool) -> Gpu:
        parent = None
        if self._nvml.call("nvmlDeviceIsMigDeviceHandle", self._handle):
            parent = self._get("DeviceHandleFromMigDeviceHandle")
        mig = parent is not None or (self._get("MigMode") or [0])[0] == 1
        memory = self._memory()
        unified = memory is None and self._nvml.error == NOT_SUPPORTED and not mig
        index = self._nvml.call("nvmlDeviceGetIndex", self._handle if parent is None else parent)
        capability = self._get("CudaComputeCapability")
        return Gpu(
            device,
            index=index or 0,
            name=self._get("Name"),
            total_bytes=memory.total if memory else None,
            capability=(capability[0], capability[1]) if capability else None,
            max_clock_mhz=_plausible(self._get("MaxClockInfo", pynvml.NVML_CLOCK_SM), 20_000),
            guessed=guessed,
            wddm=(self._get("DriverModel") or [None])[0] == pynvml.NVML_DRIVER_WDDM,
            mig=mig,
            unified_memory=unified,
        )

    def _read_state(self) -> tuple[int | None, int]:
        """The bytes in use and the reasons for a slowdown.

        Each call takes the GIL anew, so after a while figures that stand still are read less often.
        """
        self._reads += 1
        settled = clock.now() > self._closely_until and not self._state_moved
        if settled and self._reads % LATER_GAPS:
            return self._state
        memory = self._memory()
        self._note("memory", memory is not None)
        reasons = self._get("CurrentClocksEventReasons")
        if reasons is None:
            reasons = self._get("CurrentClocksThrottleReasons")
        used = min(memory.used, memory.total) if memory else None
        state = used, (reasons or 0) & ABNORMAL_CLOCK_REASONS
        if state[1]:  # a slowdown may flicker
            self._closely_until = clock.now() + CLOSELY_FOR_S
        self._state_moved = state != self._state
        self._state = state
        return state

    def _memory(self) -> Any:
        """Version 2 matches nvidia-smi. Version 1 counts what the driver keeps for itself, too."""
        memory = self._get("MemoryInfo", version=pynvml.nvmlMemory_v2) or self._get("MemoryInfo")
        return memory if memory and 0 < memory.total < 1 << 50 and memory.used < 1 << 50 else None

    def _read_utilization(self, in_step: bool) -> None:
        rates = self._get("UtilizationRates")
        now = clock.now()
        pct = _plausible(rates.gpu, 100) if rates else None
        self._nonzero_seen |= bool(pct)
        if self.card.unified_memory and not self._nonzero_seen:
            self._note("utilization", False)  # Jetson answers 0% under load
            return
        if pct is not None:
            self._polled = True
            self.utilization.add_poll(now, pct, in_step)
        if now - self._history_at >= _HISTORY_EVERY_S and not self.card.mig:
            self._history_at = now
            self._read_history()
        from_history = self.utilization.known_until > now - 2 * _HISTORY_EVERY_S
        self._note("utilization", pct is not None if self._polled else from_history)

    def _read_history(self) -> None:
        result = self._get("Samples", pynvml.NVML_GPU_UTILIZATION_SAMPLES, self._history_stamp)
        stamped = sorted((s.timeStamp, s.sampleValue.uiVal) for s in result[1]) if result else []
        if not stamped:
            return
        wall = time.time()
        now = clock.now()
        if not -0.05 <= wall - stamped[-1][0] / 1e6 <= self.utilization.period + 0.3:
            return  # on another clock than ours, or from before an idle spell
        self._history_stamp = stamped[-1][0]
        self.utilization.add_history(
            [(now - wall + stamp / 1e6, pct) for stamp, pct in stamped if pct <= 100]
        )

    def _note(self, what: str, worked: bool) -> None:
        """Keep `card.unreadable` up to date. What has once been unreadable stays listed."""
        self._failures[what] = 0 if worked else self._failures[what] + 1
        # The first answer counts at once, except for a shared-memory card that may just be idle.
        patience = 5 if self.card.unified_memory and what == "utilization" else 1
        lasting = self._failures[what] >= patience * _FAILURES_TO_REPORT
        if lasting and what not in self.card.unreadable:
            self.card = replace(self.card, unreadable=(*self.card.unreadable, what))


def _plausible(value: int | None, most: int) -> int | None:
    return value if value is not None and 0 <= value <= most else None
