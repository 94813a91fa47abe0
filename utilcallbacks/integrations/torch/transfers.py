"""Times a hand-written loop's moves of each batch to the device."""

from collections.abc import Callable
from statistics import median
from typing import Any

from ...monitor.run_monitor import RunMonitor
from ...records.thresholds import LIMITS
from ...runtime import clock
from .uploads import Uploads

_MIN_SHORT_MOVES = 3


class Transfers:
    """Times each long move as the transfer phase, and adds up a step's many short ones."""

    def __init__(self, run: RunMonitor, model_is_compiled: bool) -> None:
        self._run = run
        self._phase = run.phase("transfer", mode=None)
        self._uploads = Uploads(self._time_move, model_is_compiled)
        self._short_moves: list[float] = []  # the seconds of each, in this step

    def watch(self, batch: object, first: bool) -> None:
        """Starts on a step's batch, but not during the warm-up, which shows what is compiled."""
        run = self._run
        if run.on_gpu() and run.steps_done(run.mode()) >= LIMITS.warm_up_steps:
            self._uploads.watch(batch, first)

    def release(self) -> None:
        """Lets go of the batch, as its step has ended."""
        self._uploads.release()
        moves, self._short_moves = self._short_moves, []
        if len(moves) >= _MIN_SHORT_MOVES:
            # The median, since the first also waits for the work that was launched before it.
            seconds = median(moves) * len(moves) * self._uploads.stride
            if seconds >= LIMITS.min_wait_s:
                self._run.add_transfers(seconds, timed_s=sum(moves))

    def _time_move(self, move: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._phase:
            began = clock.now()
            moved = move(*args, **kwargs)
            seconds = clock.now() - began
        if seconds < LIMITS.min_wait_s and not kwargs.get("non_blocking"):
            self._short_moves.append(seconds)
        return moved
