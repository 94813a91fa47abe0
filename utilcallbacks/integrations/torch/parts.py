"""What a Trainer would announce, and a hand-written loop does not: moves, saves and pauses."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from ...monitor.run_monitor import RunMonitor
from ...records.thresholds import LIMITS
from ...runtime import clock
from .saves import savers
from .uploads import Uploads


class Transfers:
    """Times the moves of each batch to the device."""

    def __init__(self, fit: RunMonitor, model_is_compiled: bool) -> None:
        self._fit = fit
        self._timed = fit.timed("transfer", None)
        self._uploads = Uploads(self._around, model_is_compiled)
        self._short: list[float] = []  # the seconds of this step's short moves

    def watch(self, batch: object, first: bool) -> None:
        """Not during warm-up, which shows what is compiled."""
        fit = self._fit
        if fit.journal.run.on_gpu and fit.steps.done[fit.timer.mode] >= LIMITS.warm_up_steps:
            self._uploads.watch(batch, first)

    def release(self) -> None:
        """The clock finds the GPU's wait in each long move. Many short ones add up to one, too."""
        self._uploads.release()
        if not self._short:
            return
        short, self._short = self._short, []
        # The first also waits for the work that is queued before it.
        seconds = median(short) * len(short) * self._uploads.stride if len(short) > 2 else 0
        if seconds >= LIMITS.least_wait_s:
            timer = self._fit.timer
            mode = self._fit.timer.mode
            untimed = max(seconds - sum(short), 0)
            timer.phase("step", mode).seconds -= untimed
            timer.phase("transfer", mode).seconds += untimed
            timer.phase("transfer", mode).add_wait(seconds)

    def _around(self, move: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._timed:
            began = clock.now()
            moved = move(*args, **kwargs)
            spent = clock.now() - began
        if spent < LIMITS.least_wait_s and not kwargs.get("non_blocking"):
            self._short.append(spent)
        return moved


class Checkpoints:
    """Times the calls that save, in a step or between epochs."""

    def __init__(self, fit: RunMonitor, is_here: Callable[[], bool]) -> None:
        self._fit = fit
        self._is_here = is_here
        self._saving = False

    def attach(self) -> None:
        for module, name, known_as in savers():
            self._fit.patches.wrap(module, name, partial(self._around, known_as))

    def _around(self, name: str, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        fit = self._fit
        if self._saving or not self._is_here():
            return save(*args, **kwargs)
        site = fit.guard.run("loop timing", fit.sources.site_of, sys._getframe())
        self._saving = True
        try:
            with fit.timed("checkpoint", name=name, site=site):
                return save(*args, **kwargs)
        finally:
            self._saving = False


class StallExemption:
    """Keeps work that finishes no step, such as unwrapped validation, from reading as a stall.

    While the loop is `aside`, a change in its stack is progress. Standing still is excused for a
    long while too; under the user's own `stall_timeout`, only if the device is at work.
    """

    def __init__(self, fit: RunMonitor, aside: Callable[[], bool]) -> None:
        self._fit = fit
        self._aside = aside
        self._before = fit.watcher.on_check
        self._is_empty: Callable[[], bool | None] | None = None
        self._stack: object = None
        self._moved_at = clock.now()

    def attach(self) -> None:
        self._fit.watcher.on_check = self._check

    def _check(self) -> None:
        self._before()
        fit = self._fit
        now = clock.now()
        if not threading.current_thread().name.startswith("utilcallbacks"):
            return  # someone is asking for the report
        if fit.timer.current.kind not in ("loop", "step") or not self._aside():
            self._stack = None
            return
        if (stack := fit.stacks.snapshot()) != self._stack:
            self._stack = stack
            self._moved_at = now
        if self._moved_at == now or (
            now - self._moved_at < LIMITS.stall_patient_s
            and (fit.options.stall_timeout is None or self._device_is_at_work())
        ):
            fit.steps.progress_at = now

    def _device_is_at_work(self) -> bool:
        self._is_empty = self._is_empty or self._fit.timer.queue.watcher()
        return self._is_empty() is False
