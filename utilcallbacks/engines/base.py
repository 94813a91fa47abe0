"""What the life cycle asks of a framework. Each engine subclasses these and overrides what it can.

A method may raise: the life cycle's guard then turns that part off and says so. All are called on
the training thread unless they say otherwise, and none may wait for the device.
"""

from collections.abc import Callable
from typing import Any

from ..distributed.job import Job
from ..records.base import Mode
from ..records.environment import Build
from ..records.ops import Trace
from ..records.placement import Allocator, Device, Placement
from ..records.setup import Compile, Pipeline, Settings
from ..runtime.sites import Position


class Tracer:
    """Looks at the ops of single steps. The life cycle says when; this base sees nothing."""

    # It has something to report even when the model is on the CPU.
    works_without_gpu = False
    # A traced step takes extra GPU memory, so none is traced while the GPU is nearly full.
    needs_gpu_memory = False
    # It traces only scheduled steps, so a fit that ends before the first has its ops unseen.
    follows_schedule = False

    def __init__(self) -> None:
        # Modes whose next step it wants whatever the schedule says: a graph's first call, or a
        # second look to see whether some work recurs.
        self.wanted: set[Mode] = set()
        # Calls known to launch device ops, so that time in them is not taken for host code.
        self.launches: set[Position] = set()
        # Calls known to make the host wait for the device.
        self.syncs: set[Position] = set()
        # To call where the step's memory may be at its highest. It takes about 100 µs.
        self.on_peak: Callable[[], None] = lambda: None

    def begin(self, mode: Mode, batch: object) -> bool:
        """Start on the step that comes next. False declines it, and `end` is then not called."""
        return False

    def end(self, failed: bool = False) -> Trace | None:
        """Stop and undo everything, also when the step raised."""
        return None

    def announced(self) -> list[Trace]:
        """What it has learnt outside traced steps since the last call."""
        return []

    def close(self) -> None:
        """Undo everything at the end of the fit. It may come twice, or from another thread."""


class DeviceStream:
    """The device's queue of work. This base knows nothing of it."""

    def mark(self) -> Any:
        """Put a timestamp in the queue, or return None if that cannot be done."""
        return None

    def between(self, first: Any, last: Any) -> float | None:
        """Seconds on the device between two marks; None until it has reached the last."""
        return None

    def is_empty(self) -> bool | None:
        """Whether the device has run dry; None if that is not known."""
        return None

    def watcher(self) -> Callable[[], bool | None]:
        """Called on a background thread: an `is_empty` that is safe on that thread."""
        return lambda: None


class Engine:
    """One framework's view of one model."""

    name: str  # "torch", "tensorflow" or "jax"
    # Keras passes the step function an iterator, and the step fetches its own batch.
    step_fetches_batch = False
    # Keras fetches the batch before the step begins, and passes it to the step function.
    step_takes_batch = False

    def note_result(self, result: object) -> None:
        """Receive what Keras's step function has just returned."""

    def build(self) -> Build:
        """What the installed framework can reach. Asked only when the weights are on the CPU."""
        raise NotImplementedError

    def placement(self) -> Placement | None:
        """Where the weights are now; None while there are none, as in an unbuilt model."""
        raise NotImplementedError

    def devices(self, labels: tuple[str, ...]) -> tuple[Device, ...]:
        """Describe `Placement.devices`. From here on, `allocator` reads these."""
        raise NotImplementedError

    def allocator(self) -> Allocator | None:
        """The allocator's figures. Also called from a background thread."""
        return None

    def queue(self) -> DeviceStream:
        """Asked once, after `devices`."""
        return DeviceStream()

    def tracer(self) -> Tracer:
        """Asked once, before the first step, unless `trace_ops` is off."""
        return Tracer()

    def settings(self) -> Settings:
        """The settings that make steps slow."""
        return Settings()

    def pipeline(self, mode: Mode, source: object) -> Pipeline:
        """Describe a source of batches without drawing from it."""
        return Pipeline(mode, "other")

    def compiled(self, mode: Mode, batch: object) -> Compile | None:
        """What was compiled since the last call. Asked after the first steps and each slow one."""
        return None

    def job(self) -> Job | None:
        """The job that this process is a rank of; None on its own. Asked once, first of all."""
        return None

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Whether `error` says that the device's memory ran out."""
        return False

    def close(self) -> None:
        """Undo every patch and listener. It may come from another thread."""
