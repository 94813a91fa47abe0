"""Samples the threads on which TensorFlow and Keras run an input pipeline's Python."""

from ..records.timing import LoaderLoad, StackTime
from ..runtime.backoff import Backoff
from ..runtime.threads import CAN_READ_OTHERS, frames_of, other_threads
from .phases import PhaseTimer
from .stack_places import Snapshot, StackReader

# TensorFlow calls Python through this file, and has it on a stack only for the length of a call.
_CALLS_PYTHON = "script_ops.py"
# Keras's own threads are in these files, also while they have nothing to do.
_KERAS_THREADS = ("py_dataset_adapter.py", "data_utils.py")


class LoaderThreads:
    """Each sample stands for the time since the last. It belongs to the watcher's thread."""

    def __init__(self, timer: PhaseTimer, reader: StackReader) -> None:
        self._timer = timer
        self._reader = reader
        self._gap = Backoff(first=0.02, factor=1.02, longest=0.5)
        self._read_at: float | None = None

    def rest(self) -> None:
        self._read_at = None

    def read(self, now: float) -> LoaderLoad | None:
        """Returns where the pipeline's Python is at work, if a sample is due."""
        if self._read_at is None:
            self._read_at = now
        seconds = now - self._read_at
        if seconds < self._gap.gap or not CAN_READ_OTHERS:
            return None
        self._read_at = now
        self._gap.advance()
        phase = self._timer.current
        threads = other_threads() - {self._timer.thread}
        stacks = [frames_of(thread, "f_code", "f_lasti") for thread in threads]
        ours = [stack for stack in stacks if _is_in(stack, _CALLS_PYTHON, *_KERAS_THREADS)]
        places = [place for place in map(self._reader.place, ours) if place.sites]
        at_work = bool(places) or any(_is_in(stack, _CALLS_PYTHON) for stack in ours)
        times = tuple(
            StackTime(
                phase=phase.kind,
                activity=place.activity,
                sites=place.sites,
                library=place.library,
                seconds=seconds / len(places),
                mode=phase.mode,
            )
            for place in places
        )
        return LoaderLoad(threads_s=seconds, python_s=seconds * at_work, stacks=times)


def _is_in(stack: Snapshot, *files: str) -> bool:
    return any(code.co_filename.endswith(files) for code, _ in stack)
