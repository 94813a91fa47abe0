"""The background thread that looks at the training thread. It never calls the driver."""

import threading
from collections.abc import Callable

from ..hardware.reader import DENSE_SAMPLING_S, SPARSE_SAMPLING_TICKS
from ..records.events import Stall
from ..records.thresholds import LIMITS
from ..runtime import clock, gil, threads
from ..runtime.flag import Flag
from ..runtime.guard import Guard, Part
from .collectors import Collectors
from .readings import Readings

# Each waking takes the GIL, so after `DENSE_SAMPLING_S` there are fewer.
_CHECK_EVERY_S = 0.2
_LATER_CHECKS_S = 1.0
_LIGHT_MEMORY_S = 5.0
_NEARLY_DUE = 0.75
_RECENT_S = 2.0
_STOP_TIMEOUT_S = 2.0


class Watcher:
    """Samples stacks, memory and the loader's workers, and runs the watchdog.

    `on_stall` is called on its thread.
    """

    def __init__(
        self,
        *,
        collectors: Collectors,
        readings: Readings,
        memory_interval_s: float,
        on_stall: Callable[[Stall], None],
        guard: Guard,
    ) -> None:
        self._collectors = collectors
        self._readings = readings
        self._memory_interval_s = memory_interval_s
        self._on_stall = on_stall
        self._guard = guard
        self._check = guard.wrap(Part.WATCHDOG, self._run_checks)
        self._read_gpu_idles = guard.wrap(Part.STACK_SAMPLING, self._gpu_has_idle_time)
        self._extra_checks: tuple[Callable[[], None], ...] = ()
        self._checked_at = 0.0
        self._memory_read_at = 0.0
        self._closely_until = clock.now() + DENSE_SAMPLING_S
        self._gpu_idles = True
        self._rests = False  # steps are only counted, and the open one is no pause
        self._stop = Flag()
        self._thread = threading.Thread(target=self._run, name="utilcallbacks-watcher", daemon=True)

    def add_check(self, check: Callable[[], None]) -> None:
        """Has `check` called on this thread, before each check of the watchdog."""
        self._extra_checks = (*self._extra_checks, check)

    def start(self) -> None:
        self._guard.run(Part.WATCHDOG, self._thread.start)

    def stop(self) -> None:
        self._stop.set()
        self.join(_STOP_TIMEOUT_S)

    def join(self, timeout_s: float) -> None:
        """Waits for the thread to end, unless the caller is that thread."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout_s)

    def _run(self) -> None:
        sampler = self._collectors.stack_sampler
        suspensions = self._collectors.suspensions
        while not self._stop.is_set():
            due_at = self._do_what_is_due()
            suspensions.begin()
            if self._rests:
                sampler.rest(self._collectors.steps.ended_at)
                burst_at = self._collectors.light_steps.burst_at
                due_at = min(due_at, burst_at) if burst_at > clock.now() else due_at
            elif self._samples_stacks:
                if clock.now() >= sampler.due_at:
                    sampler.sample(self._stop)
                due_at = min(due_at, sampler.due_at)
            elif self._can_sample_stacks:
                sampler.skip()
            suspensions.sleep(self._stop, due_at)
            is_overdue = self._samples_stacks and sampler.is_overdue
            if is_overdue and not self._stop.is_set() and not self._may_rest():
                sampler.sample(self._stop)
            if suspensions.end():
                self._collectors.steps.note_other_work(clock.now())  # or it would be a stall

    def _may_rest(self) -> bool:
        light = self._collectors.light_steps
        return light.is_on and not self._guard.run(Part.LIGHT_MODE, light.is_in_pause)

    @property
    def _samples_stacks(self) -> bool:
        return bool(self._readings.devices) and self._gpu_idles and self._can_sample_stacks

    @property
    def _can_sample_stacks(self) -> bool:
        return threads.CAN_READ_OTHERS and Part.STACK_SAMPLING not in self._guard.off

    def _do_what_is_due(self) -> float:
        """Does what is nearly due too, which saves a waking. Returns when the next work is."""
        collectors = self._collectors
        now = clock.now()
        check_s = _CHECK_EVERY_S
        memory_s = self._memory_interval_s
        if now > self._closely_until:
            check_s = min(max(collectors.stalls.longest_gap_s, _CHECK_EVERY_S), _LATER_CHECKS_S)
            memory_s *= SPARSE_SAMPLING_TICKS
        self._rests = self._may_rest()
        if self._rests:
            memory_s = max(memory_s, _LIGHT_MEMORY_S)
        elif now - collectors.steps.ended_at > collectors.light_steps.pause_s:
            collectors.sampler.ask_for_reading()  # the watchdog goes by the latest
        if now - self._memory_read_at >= memory_s * _NEARLY_DUE:
            self._memory_read_at = now
            collectors.memory.publish()
            collectors.ram.sample()
        if now - self._checked_at >= check_s * _NEARLY_DUE:
            self._checked_at = now
            self._gpu_idles = self._rests or bool(self._read_gpu_idles())
            self._check()
        if self._rests:
            collectors.loader.rest()
        elif self._readings.has_workers:
            collectors.loader.read_if_waiting(now)
        return min(self._memory_read_at + memory_s, self._checked_at + check_s)

    def _gpu_has_idle_time(self) -> bool:
        util_pct = self._collectors.sampler.recent_util_pct(_RECENT_S)
        return util_pct is None or util_pct < 100 * LIMITS.sample_below_util

    def _run_checks(self) -> None:
        gil.relax(self._collectors.sampler)  # it may be stuck in the driver
        for check in self._extra_checks:
            check()
        if not self._stop.is_set() and (stall := self._collectors.stalls.check()):
            self._on_stall(stall)
