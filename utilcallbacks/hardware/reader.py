"""Polls one GPU: decides what to read at each tick, and publishes the results."""

import math
from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from ..records.gpus import Gpu, ThrottleReason
from ..records.placement import Device
from ..runtime import clock
from .backend import Activity, GpuBackend, GpuHandle
from .blind_spots import BlindSpots
from .processes import GpuProcesses, read_processes
from .throttling import Throttling
from .utilization import Span, Utilization, mean

# Memory is read at every tick for this long, and then at every fifth while it does not change.
DENSE_SAMPLING_S = 10.0
SPARSE_SAMPLING_TICKS = 5
# These calls are slow, and hold up the training thread's allocations while they run.
_HISTORY_EVERY_S = 1.0
_PROCESSES_EVERY_S = 2.0
_SPARSE_PROCESSES_EVERY_S = 10.0
_EARLY_PROCESS_READS = 6
_MAX_HISTORY_DELAY_S = 0.3  # beyond the driver's period
_FAILURES_TO_REPORT = 3  # in a row, since a driver's error may pass
_MAX_READINGS = 3000
# A late poll that reads this much shows that the GPU had work all the while.
_STILL_BUSY_PCT = 90
# Blind spots are weighed against the run so far, within these limits.
_MIN_RECENT_S = 3.0
_MAX_RECENT_S = 60.0


class Reading(NamedTuple):
    """One GPU at one tick of the sampler. None is a value that was not read."""

    at: float
    seconds: float  # since the tick before
    used_bytes: int | None
    throttle_reasons: ThrottleReason
    clock_mhz: int | None
    temperature_c: int | None
    power_w: float | None
    sm_active_pct: float | None
    tensor_active_pct: float | None
    processes: GpuProcesses | None
    is_slowed: bool
    healthy_clock_mhz: int | None


class _State(NamedTuple):
    """The readings that seldom change."""

    used_bytes: int | None = None
    throttle_reasons: ThrottleReason = ThrottleReason.NONE


class GpuReader:
    """Reads one of the run's GPUs, of any vendor.

    The sampler's thread owns it, and alone calls its methods. That thread publishes `gpu` and
    `latest` by replacing them with new immutable values. Any thread may read those, and query
    `utilization`. Every reading is handed over in the queue `readings`, which one consumer empties.
    """

    def __init__(
        self, backend: GpuBackend, device: Device, *, interval: float, detailed: bool
    ) -> None:
        self._handle = backend.open(device)
        self._detailed = detailed
        self.gpu = self._handle.describe(device) if self._handle else Gpu(device)
        self.utilization = Utilization(interval)
        self.latest: Reading | None = None
        self.readings: deque[Reading] = deque(maxlen=_MAX_READINGS)

        # What has never worked is reported at its first failure.
        self._failures = {"utilization": _FAILURES_TO_REPORT, "memory": _FAILURES_TO_REPORT}
        self._doubted_pct = _stuck_pct(self.gpu)  # its figure counts once it has left this
        self._instants: list[Span] = []  # since the latest reading
        self._opened_at = self._instant_at = clock.now()
        self._late_in_step: int | None = None
        self._blind_spots = BlindSpots()
        self.is_held_up = False  # calls that hold the GIL put the polls off, so they were given up
        self._polling_works = False
        self._history_read_at = -math.inf

        self._throttling = Throttling(self.gpu.max_clock_mhz)
        self._ticks = 0
        self._state = _State()
        self._state_changed = True
        self._every_tick_until = clock.now() + DENSE_SAMPLING_S

        self._processes: GpuProcesses | None = None
        self._processes_read_at = -math.inf
        self._process_reads = 0

    def read(self, *, just_published: bool = False, sparse: bool = False) -> None:
        """Take one reading. `just_published` says that the driver's utilization is brand new.

        A `sparse` one relies on the driver's history for the time since the last.
        """
        handle = self._handle
        if handle is None:
            return
        util_pct = self._read_utilization(handle, just_published, sparse)
        state = self._read_state(handle, sparse)
        with_sensors = self._detailed or bool(state.throttle_reasons)
        with_clock = with_sensors or self._throttling.wants_clock(util_pct)
        clock_mhz = handle.clock_mhz() if with_clock else None
        temperature_c = handle.temperature_c() if with_sensors else None
        is_slowed = self._throttling.add(state.throttle_reasons, clock_mhz, temperature_c, util_pct)
        power_w = handle.power_w() if self._detailed else None
        now = clock.now()
        processes = self._read_processes(handle, now, sparse)
        activity = handle.activity() if self._detailed else Activity()
        self.latest = Reading(
            at=now,
            seconds=now - self.latest.at if self.latest else 0,
            used_bytes=state.used_bytes,
            throttle_reasons=state.throttle_reasons,
            clock_mhz=clock_mhz,
            temperature_c=temperature_c,
            power_w=power_w,
            sm_active_pct=activity.sm_pct,
            tensor_active_pct=activity.tensor_pct,
            processes=processes,
            is_slowed=is_slowed,
            healthy_clock_mhz=self._throttling.healthy_clock_mhz,
        )
        self.readings.append(self.latest)

    def poll_instant(self) -> None:
        """Poll an instantaneous utilization. The next reading is the mean of these polls."""
        if not (self._handle and self.wants_instants):
            return
        pct = self._handle.utilization_pct()
        since, self._instant_at = self._instant_at, clock.now()
        step, self._late_in_step = self._late_in_step, None
        if pct is not None:
            self._instants.append(Span(since, self._instant_at, pct))
            if step is not None and pct < _STILL_BUSY_PCT:
                self._note_blind_spot(step, since, self._instant_at)

    def note_late(self, step: int) -> None:
        """The next poll comes late, in this step of the run."""
        self._late_in_step = step

    @property
    def wants_instants(self) -> bool:
        return self.gpu.instantaneous and not self.is_held_up

    @property
    def can_be_sparse(self) -> bool:
        """Whether seldom readings would miss nothing. Throttling has no history."""
        return self._has_fresh_history and not self._state.throttle_reasons

    @property
    def _has_fresh_history(self) -> bool:
        series = self.utilization
        if series.published_at is None:
            return False
        return self._history_read_at - series.published_at <= series.period + _MAX_HISTORY_DELAY_S

    def close(self) -> None:
        if self._handle:
            self._handle.close()

    def _read_utilization(
        self, handle: GpuHandle, just_published: bool, sparse: bool
    ) -> float | None:
        """Adds to `utilization`, and returns the driver's latest figure."""
        pct = self._mean_of_instants() if self.gpu.instantaneous else handle.utilization_pct()
        if self.is_held_up:
            return None
        now = clock.now()
        if pct is not None and round(pct, 3) != self._doubted_pct:
            self._doubted_pct = None
        if self._doubted_pct is not None:
            self._track_failures("utilization", worked=False, may_be_true=pct is not None)
            return None
        if (sparse or now - self._history_read_at >= _HISTORY_EVERY_S) and not self.gpu.mig:
            self._history_read_at = now
            samples = handle.utilization_history(self.utilization.period + _MAX_HISTORY_DELAY_S)
            self.utilization.add_history(samples)
        if sparse and (self._has_fresh_history or pct == 0):
            self.utilization.add_unpolled(now)
        if pct is not None:
            self._polling_works = True
            self.utilization.add_poll(now, pct, just_published or self.gpu.instantaneous)
        if self._polling_works:
            worked = pct is not None
        else:
            worked = self.utilization.known_until > now - 2 * _HISTORY_EVERY_S
        self._track_failures("utilization", worked=worked)
        return pct

    def _note_blind_spot(self, step: int, start: float, end: float) -> None:
        recent_s = min(max(end - self._opened_at, _MIN_RECENT_S), _MAX_RECENT_S)
        self._blind_spots.add(step, start, end, recent_s)
        if self._blind_spots.are_too_many:  # so the readings up to now are too low as well
            self.utilization = Utilization()
            self._instants = []
            self.is_held_up = True

    def _mean_of_instants(self) -> float | None:
        self.poll_instant()
        instants, self._instants = self._instants, []
        if not self._polling_works:  # the first poll stands for no time
            return instants[-1].pct if instants else None
        return mean(instants)

    def _read_state(self, handle: GpuHandle, sparse: bool) -> _State:
        """The bytes in use and the reasons for throttling.

        Each call takes the GIL anew, so after a while values that stand still are read less often.
        """
        self._ticks += 1
        settled = clock.now() > self._every_tick_until and not self._state_changed
        if settled and not sparse and self._ticks % SPARSE_SAMPLING_TICKS:
            return self._state
        memory = handle.memory()
        self._track_failures("memory", worked=memory is not None)
        state = _State(memory.used_bytes if memory else None, handle.throttle_reasons())
        if state.throttle_reasons:  # throttling may flicker
            self._every_tick_until = clock.now() + DENSE_SAMPLING_S
        self._state_changed = state != self._state
        self._state = state
        return state

    def _read_processes(self, handle: GpuHandle, now: float, sparse: bool) -> GpuProcesses | None:
        """The GPU's processes, read anew if that is due."""
        shared = self._processes and self._processes.strangers
        interval = _SPARSE_PROCESSES_EVERY_S if sparse and not shared else _PROCESSES_EVERY_S
        if shared and self._process_reads < _EARLY_PROCESS_READS:
            # The first read may have come before the driver had sampled any process.
            interval /= _EARLY_PROCESS_READS
        if now - self._processes_read_at >= interval:
            self._processes_read_at = now
            self._process_reads += 1
            self._processes = read_processes(handle)
            if self._processes and not self.gpu.listed:
                self.gpu = replace(self.gpu, listed=self._processes.listed)
        return self._processes

    def _track_failures(self, what: str, *, worked: bool, may_be_true: bool = False) -> None:
        """List `what` as unreadable once it has failed often enough in a row. It stays listed."""
        self._failures[what] = 0 if worked else self._failures[what] + 1
        limit = _FAILURES_TO_REPORT * (5 if may_be_true else 1)  # a doubted figure may soon move
        if self._failures[what] >= limit and what not in self.gpu.unreadable:
            self.gpu = replace(self.gpu, unreadable=(*self.gpu.unreadable, what))


def _stuck_pct(gpu: Gpu) -> int | None:
    """Jetson answers 0% under load, and some of AMD's firmware 100% while idle."""
    if gpu.unified_memory and gpu.device.nvidia:
        return 0
    return 100 if gpu.instantaneous and not gpu.mig else None
