"""The background thread that watches the training thread. It never calls the driver."""

import threading
from collections.abc import Callable

from ..analysis.totals import add_loads
from ..collectors.memory import MemoryWatch
from ..collectors.phases import PhaseTimer
from ..collectors.stacks import Profile
from ..collectors.stalls import Watchdog
from ..hardware.card import CLOSELY_FOR_S, LATER_GAPS
from ..hardware.host import Workers
from ..hardware.sampler import GpuSampler
from ..records.events import Stall
from ..records.thresholds import LIMITS
from ..records.timing import LoaderLoad
from ..runtime import clock, gil
from ..runtime.flag import Flag
from ..runtime.guard import Guard

# Each waking takes the GIL, so after `CLOSELY_FOR_S` there are fewer.
_CHECK_EVERY_S = 0.2
_LATER_CHECKS_S = 1.0
_NEARLY = 0.75
_FIRST_WORKERS_GAP_S = 0.15
_LONGEST_WORKERS_GAP_S = 20.0


class Watcher:
    """Samples stacks, memory and the loader's workers, and runs the watchdog."""

    def __init__(
        self,
        guard: Guard,
        interval: float,
        timer: PhaseTimer,
        sampler: GpuSampler,
        memory: MemoryWatch,
        profile: Profile,
        watchdog: Watchdog,
        on_stall: Callable[[Stall], None],
    ) -> None:
        self.on_gpu = False
        self.has_workers = False
        self.on_check: Callable[[], None] = lambda: None
        self._guard = guard
        self._interval = interval
        self._timer = timer
        self._sampler = sampler
        self._memory = memory
        self._profile = profile
        self._watchdog = watchdog
        self._on_stall = on_stall
        self._workers = Workers()
        self._load: LoaderLoad | None = None
        self._workers_at = 0.0
        self._workers_gap = _FIRST_WORKERS_GAP_S
        self._checked_at = self._memory_at = 0.0
        self._closely_until = clock.now() + CLOSELY_FOR_S
        self._gpu_idles = True
        self._stop = Flag()
        self._thread = threading.Thread(target=self._run, name="utilcallbacks-watcher", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(2)

    def take_load(self) -> LoaderLoad | None:
        load, self._load = self._load, None
        return load

    def _run(self) -> None:
        run = self._guard.run
        profile = self._profile
        while True:
            if self._samples_stacks and profile.overdue:
                run("stack sampling", profile.sample, self._stop)
            due = self._do_chores()
            if self._samples_stacks:
                if clock.now() >= profile.due:
                    run("stack sampling", profile.sample, self._stop)
                due = min(due, profile.due)
            else:
                run("stack sampling", profile.skip)
            if self._stop.wait(due - clock.now()):
                return

    @property
    def _samples_stacks(self) -> bool:
        return self.on_gpu and self._gpu_idles and "stack sampling" not in self._guard.off

    def _do_chores(self) -> float:
        """Those that are nearly due too, which saves a waking. Returns when the next one is."""
        run = self._guard.run
        now = clock.now()
        check_s = _CHECK_EVERY_S
        memory_s = self._interval
        if now > self._closely_until:
            check_s = min(max(self._watchdog.longest_gap_s, _CHECK_EVERY_S), _LATER_CHECKS_S)
            memory_s *= LATER_GAPS
        if now - self._memory_at >= memory_s * _NEARLY:
            self._memory_at = now
            run("memory readings", self._memory.sample)
        if now - self._checked_at >= check_s * _NEARLY:
            self._checked_at = now
            self._gpu_idles = bool(run("stack sampling", self._gpu_has_idle_time))
            run("the watchdog", self._check)
        if self.has_workers and now >= self._workers_at:
            run("loader readings", self._look_at_workers, now)
        return min(self._memory_at + memory_s, self._checked_at + check_s)

    def _gpu_has_idle_time(self) -> bool:
        util = self._sampler.recent_util_pct(2.0)
        return util is None or util < 100 * LIMITS.sample_below_util

    def _check(self) -> None:
        gil.relax(self._sampler)  # it may be stuck in the driver
        self.on_check()
        if not self._stop.is_set() and (stall := self._watchdog.check()):
            self._on_stall(stall)

    def _look_at_workers(self, now: float) -> None:
        """Only while the training thread is found waiting for them, and ever less often."""
        phase = self._timer.current
        if phase.kind == "input" and now - self._timer.since > LIMITS.least_wait_s:
            self._workers_at = now + self._workers_gap
            self._workers_gap = min(self._workers_gap * 1.2, _LONGEST_WORKERS_GAP_S)
            if load := self._workers.look():
                self._load = add_loads(self._load or LoaderLoad(), load)
