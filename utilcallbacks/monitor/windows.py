"""Cuts what the collectors have measured into windows, and records them."""

from msgspec.structs import replace

from ..collectors.gpu import GpuWindow
from ..collectors.memory import MemoryUse
from ..collectors.stacks import Stacks
from ..collectors.step_times import StepTimes
from ..distributed.single_process import SingleProcess
from ..outputs.metrics import Stretch
from ..records.timing import Window
from ..runtime import clock
from .collectors import Collectors
from .recorder import Recorder


class Windows:
    """Closes one window after another. A collector that has failed leaves its fields empty.

    Attributes:
        warm_up: whether the open window is part of the warm-up.
        closed_at: when the last one ended.
    """

    def __init__(
        self, collectors: Collectors, recorder: Recorder, job: SingleProcess, started_at: float
    ) -> None:
        self.warm_up = True
        self.closed_at = started_at
        self._collectors = collectors
        self._recorder = recorder
        self._job = job
        self._started_at = started_at
        self._input_seen = True
        self._epoch = Stretch()
        self._interim = Stretch()
        self._row = Stretch()

    def input_is_not_timed(self) -> None:
        """Says, in every window from now on, that the wait for input is unknown."""
        self._input_seen = False

    def close(self) -> Window:
        """Ends the open window, and records it. Light mode has to be stopped first."""
        self._collectors.sampler.catch_up()
        suspended_s = self._leave_out_suspensions()
        now = clock.now()
        window = self._take(now)
        if suspended_s:
            window = _without_timings(window, suspended_s)
            self._job.take_waits()
        window = self._collectors.complete_window(window) or window
        self.closed_at = now
        self._epoch.add(window)
        self._interim.add(window)
        self._row.add(window)
        with self._recorder.lock:  # the rules must see both entries or neither
            self._recorder.add(window)
            if not window.warm_up and (waits := self._job.take_waits()):
                self._recorder.add(waits)
        return window

    def end_warm_up(self) -> None:
        """Ends the warm-up's last window. What the device has yet to finish of it is dropped."""
        collectors = self._collectors
        self.close()
        self.warm_up = False
        collectors.gpu_waits.forget_pending()
        collectors.step_times.forget_pending()
        collectors.gpu.steady_from(self.closed_at)
        collectors.stacks.count_from_now()
        collectors.stacks.set_paused(False)
        self._job.warm_up_ended()

    def take_interim(self) -> Stretch:
        """Returns the sum of the windows since the last line in the log."""
        stretch, self._interim = self._interim, Stretch()
        return stretch

    def take_row(self) -> Stretch:
        """Returns the sum of the windows since the last call, whichever epochs they are in."""
        stretch, self._row = self._row, Stretch()
        return stretch

    def take_epoch(self) -> Stretch:
        """Returns the sum of the epoch's windows."""
        stretch, self._epoch = self._epoch, Stretch()
        self._interim = Stretch()
        return stretch

    def epoch_so_far(self) -> Stretch:
        """Returns that sum, which later windows go on adding to."""
        return self._epoch

    def _leave_out_suspensions(self) -> float:
        """Drops what is being measured across any, and returns how long they lasted."""
        collectors = self._collectors
        suspensions = collectors.suspensions.take()
        for start, end in suspensions:
            collectors.gpu.leave_out(start, end)
            collectors.gpu_waits.forget_pending()
            collectors.step_times.forget_open()
            collectors.stacks.count_from_now()
        return sum(end - start for start, end in suspensions)

    def _take(self, now: float) -> Window:
        collectors = self._collectors
        phases = collectors.take_phases() or ()
        steps = collectors.step_times.take() or StepTimes()
        memory = collectors.memory.take() or MemoryUse()
        stacks = collectors.stacks.take() or Stacks()
        gpu = collectors.gpu.window(now, steps.pauses, memory.charted_bytes) or GpuWindow()
        paused_s = sum(pause.end - pause.start for pause in steps.pauses)
        return Window(
            end_s=round(now - self._started_at, 4),
            seconds=round(max(now - self.closed_at - paused_s, 0), 6),
            warm_up=self.warm_up,
            steps=steps.steps,
            epoch_starts=steps.epoch_starts,
            timed_steps=steps.timed_steps,
            timed_s=round(steps.timed_s, 6),
            validations=steps.validations,
            validation_s=round(steps.validation_s, 6),
            traced_s=round(steps.traced_s, 6),
            compiles=tuple(steps.compiles.values()),
            phases=phases,
            input_seen=self._input_seen,
            stacks=stacks.times,
            unsampled_s=round(stacks.unsampled_s, 4),
            queue_seen=stacks.stream_seen,
            no_stream=bool(collectors.gpu_waits.lacks_stream()),
            syncs_seen=collectors.stack_reader.knows_of_syncs,
            measured_s=gpu.measured_s,
            busy_s=gpu.busy_s,
            util_is_estimate=gpu.is_estimate,
            util_held_up=gpu.is_held_up,
            cards=gpu.uses,
            moments=gpu.moments,
            allocator=memory.allocator,
            peak_bytes=memory.peak_bytes,
            peak_bounds=memory.peak_bounds,
            ram=collectors.ram.take(),
            after_steps=collectors.growth.take("train"),
            loader=collectors.loader.take(),
        )


def _without_timings(window: Window, suspended_s: float) -> Window:
    """Nothing says in which step or phase the process stood still, so none of them counts."""
    return replace(
        window,
        suspended_s=round(suspended_s, 3),
        seconds=0,
        steps=0,
        epoch_starts=0,
        timed_steps=0,
        timed_s=0,
        validations=0,
        validation_s=0,
        traced_s=0,
        compiles=(),
        phases=(),
        stacks=(),
        unsampled_s=0,
        loader=None,
    )
