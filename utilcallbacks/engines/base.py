"""The interfaces through which the monitor asks a framework for evidence.

Each engine subclasses these and overrides what its framework can answer. Any method may raise: the
monitor's guard then turns that part off and logs it. All are called on the training thread unless
they say otherwise, and none may wait for the GPU.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..records.base import Mode
from ..records.environment import Build
from ..records.ops import Trace
from ..records.placement import Allocator, Device, Placement
from ..records.setup import Compile, Pipeline, Settings
from ..runtime.offsets import Position


class Tracer:
    """Observes the ops of single steps.

    The monitor decides which steps are traced. This base class declines them all.
    """

    # It has something to report even when the model is on the CPU.
    works_without_gpu = False
    # A traced step takes extra GPU memory, so none is traced while the GPU is nearly full.
    needs_gpu_memory = False
    # It traces only scheduled steps, so a run that ends before the first has its ops unseen.
    follows_schedule = False

    def __init__(self) -> None:
        # Modes whose next step should be traced whatever the schedule says: for a graph's first
        # call, or as a follow-up that shows whether some work recurs.
        self.wanted: set[Mode] = set()
        # Calls known to launch device ops, so that time in them is not taken for host code.
        self.launches: set[Position] = set()
        # Calls known to make the host wait for the device.
        self.syncs: set[Position] = set()
        # Called where the step's memory use may be at its highest. It takes about 100 µs.
        self.on_peak: Callable[[], None] = lambda: None
        # Called after a step with a device's label, and the most bytes that it had in use there.
        self.on_level: Callable[[str, int], None] = lambda label, in_use_bytes: None
        # Why `begin` last declined a step, as in "ops, as ...". It is shown if none is ever traced.
        self.declined: str | None = None

    def begin(self, mode: Mode, batch: object) -> bool:
        """Start tracing the next step. Return False to decline; `end` is then not called."""
        return False

    def end(self, failed: bool = False) -> Trace | None:
        """Stop tracing, undo every hook and return the trace. `failed` says the step raised."""
        return None

    def announced(self) -> list[Trace]:
        """Return what has been learned outside traced steps since the last call."""
        return []

    def close(self) -> None:
        """Undo everything at the end of the run. It may be called twice, or on another thread."""


class DeviceStream:
    """The stream in which a GPU's work is queued. This base class knows nothing about it."""

    def record_event(self) -> Any:
        """Record a timing event in the stream and return it, or None if that cannot be done."""
        return None

    def elapsed_s(self, first: Any, last: Any) -> float | None:
        """Return the GPU's seconds between two events, or None until it has reached `last`."""
        return None

    def is_idle(self) -> bool | None:
        """Whether the GPU has finished all the queued work; None if that is not known."""
        return None

    def idle_query(self) -> Callable[[], bool | None]:
        """Return a form of `is_idle` that is safe on the background thread that calls this."""
        return lambda: None


class ResetListener(NamedTuple):
    """What to call on each side of the user's reset of a peak counter, on the user's thread."""

    before: Callable[[], None]
    after: Callable[[], None]

    def around(self, reset: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `reset` between the two. It has the form that `Patches.wrap` takes."""
        self.before()
        try:
            return reset(*args, **kwargs)
        finally:
            self.after()


class Engine:
    """Answers questions about one model, using the framework that trains it."""

    name: str  # "torch", "tensorflow" or "jax"
    # Keras passes the step function an iterator, and the step fetches its own batch.
    step_fetches_batch = False
    # Keras fetches the batch before the step begins, and passes it to the step function.
    step_takes_batch = False
    # The weights are in what Keras's step function returns, which is then put in `result`.
    step_returns_state = False
    result: Any = None
    # The call or variable with which the user caps the allocator.
    cap_setting: str | None = None

    def build(self) -> Build:
        """Describe the installed framework. Called only when the weights are on the CPU."""
        raise NotImplementedError

    def placement(self) -> Placement | None:
        """Return where the weights are now, or None while there are none (an unbuilt model)."""
        raise NotImplementedError

    def devices(self, labels: tuple[str, ...]) -> tuple[Device, ...]:
        """Describe the GPUs in `Placement.devices`. From then on, `allocator` reads these."""
        raise NotImplementedError

    def allocator(self) -> Allocator | None:
        """Read the allocator's statistics. Also called on a background thread."""
        return None

    def peak_counters(self) -> Mapping[str, int]:
        """Read the GPUs' peak counters by label, if the first step is to make the weights."""
        return {}

    def watch_resets(self, listener: ResetListener) -> None:
        """Report each reset of a peak counter until `close`. Called once, after `devices`."""

    def stream(self) -> DeviceStream:
        """Return the stream that training runs on. Called once, after `devices`."""
        return DeviceStream()

    def tracer(self) -> Tracer:
        """Create the op tracer. Called once, before the first step, if `trace_ops` is on."""
        return Tracer()

    def settings(self) -> Settings:
        """Return the settings that make steps slow."""
        return Settings()

    def pipeline(self, mode: Mode, source: object) -> Pipeline:
        """Describe a source of batches without drawing from it."""
        return Pipeline(mode, "other")

    def compiled(self, mode: Mode, batch: object) -> Compile | None:
        """Return what was compiled since the last call.

        Called after each of the first steps, and after each slow one.
        """
        return None

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Whether `error` says that the device's memory ran out."""
        return False

    def close(self) -> None:
        """Undo every patch and listener. It may be called on another thread."""
