"""The `Window` entry and its parts, which say where the time went."""

from typing import Literal

from msgspec.structs import force_setattr

from .base import Component, Entry, Mode, Part, Site
from .gpus import GpuUse
from .placement import Allocator, HostRam, PeakBounds
from .setup import Compile

PhaseKind = Literal[
    "step",
    "input",
    "transfer",
    "epoch-start",
    "checkpoint",
    "logging",
    "callback",
    "garbage-collection",
    "loop",
]

# What the training thread was doing when its stack was sampled.
Activity = Literal[
    "code",
    "launch",
    "framework",
    "sync",
    "explicit-sync",
    "empty-cache",
    "saving",
    "logging",
]


class PhaseTime(Part, frozen=True):
    """Time in one phase of the loop. Phases do not overlap."""

    kind: PhaseKind
    mode: Mode
    name: str = ""  # of the callback or logger
    site: Site | None = None
    seconds: float = 0  # on the host
    waits: int = 0  # times that it lasted long enough for the GPU's wait to be measured
    wait_s: float = 0  # for how long the GPU had nothing to do in those
    longest_wait_s: float = 0  # of the kind "step", which has no waits: the longest step


class StackTime(Part, frozen=True):
    """Sampled time of the training thread in one place."""

    phase: PhaseKind
    activity: Activity
    sites: tuple[Site, ...] = ()  # the user's frames within the training loop, innermost first
    library: str | None = None  # the package that the user's innermost frame called
    seconds: float = 0
    idle_s: float = 0  # with nothing queued on the device, or with that not known
    visits: int = 0  # the steps, or the gaps between them, in which it was found
    mode: Mode = "train"
    owner: str = ""  # the phase's name
    # The user's innermost line itself calls `synchronize`. None where that does not apply.
    calls_synchronize: bool | None = None
    inside: Component | None = None  # below the user's innermost frame
    age_s: float = 0  # for how long the thread had been in the phase when it was found, on average

    def __post_init__(self) -> None:
        """Fill in `calls_synchronize` from the line's text, for a record that lacks the field."""
        call = {"code": ".synchronize(", "explicit-sync": "synchronize"}.get(self.activity)
        if self.calls_synchronize is None and call and self.sites and call in self.sites[0].text:
            force_setattr(self, "calls_synchronize", True)


class LoaderLoad(Part, frozen=True):
    """What the makers of batches did while they were watched."""

    # Worker processes.
    seconds: float = 0
    cpu_s: float = 0
    disk_wait_s: float = 0  # averaged over the workers
    read_bytes: int = 0
    busy_threads: int = 0  # the most in one worker that work about equally
    task_threads: int = 0  # the largest pool at work whose threads each do little
    # The training process itself, with all its threads.
    own_s: float = 0
    own_cpu_s: float = 0
    # Its other threads, where they run the pipeline's Python.
    threads_s: float = 0
    python_s: float = 0  # the part of `threads_s` in which one was making a batch
    stacks: tuple[StackTime, ...] = ()  # where; `phase` and `mode` are the training thread's


class Moment(Part, frozen=True, array_like=True):
    """A point on the run's charts."""

    at_s: float
    util_pct: float | None
    in_use_mib: float | None
    device_mib: float | None


class Window(Entry, frozen=True, tag="window"):
    """What was measured over one stretch of a run.

    Windows cover the run without gaps or overlaps, and none spans two epochs.
    """

    end_s: float  # since the run began
    seconds: float  # less what tracing and compiling took
    warm_up: bool = False
    steps: int = 0
    epoch_starts: int = 0
    timed_steps: int = 0  # steps whose length on the device's own clock is in `timed_s`
    timed_s: float = 0
    validations: int = 0
    validation_s: float = 0  # on the device's clock
    traced_s: float = 0
    compiles: tuple[Compile, ...] = ()
    phases: tuple[PhaseTime, ...] = ()
    input_seen: bool = True  # False where batches are read inside a graph
    stacks: tuple[StackTime, ...] = ()
    unsampled_s: float = 0  # the GPU was busy, so stacks were not sampled
    queue_seen: bool = False  # `StackTime.idle_s` was measured
    no_stream: bool = False  # nothing told when the GPU was idle, so `wait_s` is the host's time
    syncs_seen: bool = False  # a traced step has waited for the device, if only by design
    # Utilization over `seconds`. The driver reports late, so these trail by a window.
    measured_s: float = 0
    busy_s: float = 0
    cards: tuple[GpuUse, ...] = ()
    allocator: Allocator | None = None
    peak_bytes: int | None = None
    after_steps: tuple[tuple[int, int], ...] = ()  # (step, bytes in use when it had ended)
    loader: LoaderLoad | None = None
    moments: tuple[Moment, ...] = ()
    peak_bounds: PeakBounds | None = None
    ram: HostRam | None = None
    suspended_s: float = 0  # the process stood still for this long, so the window has no timings
    util_is_estimate: bool = False  # all its utilization is from the stream, not from a driver
    util_held_up: bool = False  # a source of it has been given up, for calls that hold the GIL
    # The part of `seconds` in which steps were only counted. Its share of `phases` and `stacks` is
    # extrapolated from the steps that were measured in detail.
    light_s: float = 0
