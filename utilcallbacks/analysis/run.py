"""One process's fit, with its record's entries added up. Rules read nothing else."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ..capabilities import EngineTraits, Framework, engine_named, framework_named
from ..records.base import Mode
from ..records.entries import AnyEntry
from ..records.environment import Build, Machine
from ..records.events import Degraded, End, Epoch, Stall, Start
from ..records.gpus import Gpu, Gpus, GpuUse, OtherGpu, OtherGpus
from ..records.job import Hang, Waits
from ..records.ops import HostWork, Sync, Trace
from ..records.placement import Allocator, Placement, ValidationMemory
from ..records.pooled import CallLoop, Pooled
from ..records.setup import Pipeline, Settings
from ..records.thresholds import LIMITS
from ..records.timing import Window
from .peak import Peak
from .ram import RamHistory
from .series import Chart, EpochTable, Thinned
from .totals import Latest, Totals, add_uses, highest

_MAX_KEPT = 200  # pieces of work, stalls or failures; more would only repeat them
_MAX_POINTS = 64
_RECENT_WINDOWS = 5
# A GPU with work queued for this share of the time cannot be 0% busy.
_MIN_QUEUED_SHARE = 0.2


class SeenWork(NamedTuple):
    """One piece of host work, over all the traced steps."""

    work: HostWork  # the latest, with the least `seconds` seen
    modes: frozenset[Mode]
    recurs: bool  # it is in every step, or every few
    rate: float  # the share of steps that have it, since it was first seen


@dataclass
class _Sightings:
    """The traced steps in which one piece of host work was seen."""

    work: HostWork
    first: dict[Mode, int] = field(default_factory=dict)  # the trace in which it first showed
    count: int = 0
    burst: tuple[Mode, int] | None = None  # the run of consecutive traces that it was last seen in
    recurs: bool = False
    aimed: int = 0  # of `count`, those in traces that were aimed at slow steps
    slow_step_rate: float = 0


class Run:
    """All that is known of one process's fit, in memory that grows only by a row an epoch.

    It is given a record's entries one at a time through `add`, live or from a file.
    """

    def __init__(self, start: Start) -> None:
        self.start = start
        self.machine: Machine | None = None
        self.build: Build | None = None
        self.gpus: tuple[Gpu, ...] = ()
        self.other_gpus: tuple[OtherGpu, ...] = ()
        self.placement: Placement | None = None  # the latest
        self.worst_placement: Placement | None = None  # the one with most on the CPU, on a GPU run
        self.on_gpu = False  # some weights have been on a GPU
        self.pipelines: dict[Mode, Pipeline] = {}
        self.settings = Settings()
        self.traces: dict[Mode, Trace] = {}  # the latest that counted ops
        self.slow_trace: Trace | None = None  # of those aimed at slow steps, the one with most ops
        self.unseen: list[str] = []  # what tracing could not see, and why
        self.warm_up = Totals()
        self.steady = Totals()
        self.latest = Latest()
        self.pooled: Totals | None = None  # `steady` with that of earlier runs, if it is too short
        self.pooled_runs = 0
        self.call_loop: CallLoop | None = None
        self.suspended_s = 0.0
        self.uses: dict[str, GpuUse] = {}  # by the GPU's label, over the whole run
        self.util_is_estimate = False  # the driver gives none, so it is from the stream
        self.had_estimate = False  # now or earlier
        self.util_held_up = False  # a source of it has been given up, for calls that hold the GIL
        self.util_is_stuck = False  # the driver has only ever read 0%, though the GPU has worked
        self.had_peak_bound = False  # some epoch's peak was only a lower bound
        self.allocator: Allocator | None = None
        self.steady_retries = 0  # of the allocator, after warm-up
        self.peak = Peak()
        self.steady_peak = Peak()  # without first steps, and those that compiled or tuned
        self.reserved_bytes: int | None = None
        # What the GPUs held outside the allocator's pool, in each of the latest windows.
        self.outside_pool: deque[int] = deque(maxlen=_RECENT_WINDOWS)
        self.ram = RamHistory()
        # Memory in use after steps: through each of the latest epochs, and at each epoch's end.
        self.in_epochs: deque[Thinned[tuple[int, int]]] = deque([Thinned(_MAX_POINTS)], maxlen=4)
        self.across_epochs: Thinned[tuple[int, int]] = Thinned(_MAX_POINTS)
        self.in_validation: tuple[tuple[int, int], ...] = ()  # through the latest pass
        self.chart = Chart()
        self.epochs = EpochTable()
        self.leads = False  # its epochs are the job's
        self.stalls: list[Stall] = []
        self.waits: Waits | None = None  # None unless collectives were timed
        self.latest_waits = Waits()  # over the same time as `latest`
        self.hangs: list[Hang] = []
        self.degraded: list[Degraded] = []
        self.end: End | None = None
        self.elapsed_s = 0.0
        self._has_read_busy = False
        self._epoch_peak = Peak()
        self._sightings: dict[object, _Sightings] = {}
        self._traced: dict[Mode, int] = {"train": 0, "validation": 0}
        self._usual: dict[Mode, Trace] = {}  # `traces`, as they were recorded
        self._common_syncs: dict[Mode, set[object]] = {}  # the places of those in every trace
        self._bursts = dict(self._traced)

    def add(self, entry: AnyEntry) -> None:
        """Take in the record's next entry."""
        match entry:
            case Window():
                self._add_window(entry)
            case Epoch():
                self._add_epoch(entry)
            case Pooled():
                self._add_pooled(entry)
            case Trace():
                self._add_trace(entry)
            case Placement():
                self._add_placement(entry)
            case ValidationMemory():
                self.in_validation = entry.after_steps
            case Machine():
                self.machine = entry
            case Build():
                self.build = entry
            case Gpus():
                self.gpus = entry.cards
            case OtherGpus():
                self.other_gpus = entry.cards
            case Waits():
                self.waits = (self.waits or Waits()).plus(entry)
                self.latest_waits = self.latest_waits.plus(entry)
            case Hang() if len(self.hangs) < _MAX_KEPT:
                self.hangs.append(entry)
            case Pipeline():
                self.pipelines[entry.mode] = entry
            case Settings():
                self.settings = entry
            case Stall() if len(self.stalls) < _MAX_KEPT:
                self.stalls.append(entry)
            case Degraded() if len(self.degraded) < _MAX_KEPT:
                self.degraded.append(entry)
            case End():
                self.end = entry
                self.elapsed_s = entry.end_s

    @property
    def framework(self) -> Framework:
        """The capabilities of the loop that trained."""
        return framework_named(self.start.adapter)

    @property
    def engine(self) -> EngineTraits:
        """The capabilities of the engine that trained."""
        return engine_named(self.start.engine)

    @property
    def capacity(self) -> int | None:
        """The memory of the run's GPUs, in bytes."""
        return sum(gpu.capacity or 0 for gpu in self.gpus) or None

    @property
    def peak_bytes(self) -> int | None:
        """The most that the run's tensors held."""
        return self.peak.bytes

    @property
    def peak_is_lower_bound(self) -> bool:
        """Whether they may have held more, as when something before the fit went higher."""
        return self.peak.is_lower_bound

    @property
    def ops_not_counted(self) -> str | None:
        """What the latest traced training step ran that its share of ops leaves out."""
        trace = self.traces.get("train")
        return trace.not_counted if trace else None

    @property
    def device_bytes(self) -> int | None:
        """The most that those GPUs held, for all processes."""
        return sum(use.used_bytes or 0 for use in self.uses.values()) or None

    @property
    def steady_util_pct(self) -> float | None:
        """How busy the GPUs were in the steady time, if enough of that was measured."""
        steady = self.steady
        return 100 * steady.busy_s / steady.measured_s if steady.measured_s >= 1 else None

    @property
    def util_pct(self) -> float | None:
        """How busy the GPUs were: in the steady time, or else in the whole run."""
        steady = self.steady_util_pct
        return self.whole_util_pct if steady is None else steady

    @property
    def whole_util_pct(self) -> float | None:
        """How busy the GPUs were over all that has been measured of the run."""
        measured = sum(use.measured_s for use in self.uses.values())
        if measured < LIMITS.min_reading_s * max(len(self.uses), 1):
            return None
        return 100 * sum(use.busy_s for use in self.uses.values()) / measured

    @property
    def has_slowed(self) -> bool:
        """Whether steps have become slower, for long enough to judge the time since by itself."""
        latest = self.latest.totals
        before_s = self.latest.step_s_before
        if not before_s or (latest.step_s or 0) <= (1 + LIMITS.step_change) * before_s:
            return False
        lasting_s = min(LIMITS.warn_cost * self.steady.seconds, LIMITS.new_fault_s)
        return latest.seconds >= max(lasting_s, LIMITS.certain_after_s)

    def pipeline(self, mode: Mode) -> Pipeline:
        """The source of this mode's batches. If none was recorded, one with nothing known."""
        return self.pipelines.get(mode) or Pipeline(mode, "other")

    def gpu_uses(self) -> list[tuple[Gpu, GpuUse]]:
        """Each of the run's GPUs that has readings, with those over the whole run."""
        return [(gpu, use) for gpu in self.gpus if (use := self.uses.get(gpu.device.label))]

    def share_of_elapsed(self, seconds: float) -> float:
        """These seconds as a share of the whole run so far, warm-up included."""
        return min(seconds / max(self.elapsed_s, 1e-9), 1)

    def work(self) -> list[SeenWork]:
        """The host work in the traced steps."""
        result = []
        for seen in self._sightings.values():
            chances = sum(self._traced[mode] - first for mode, first in seen.first.items())
            rate = min(seen.count / chances, 1) if chances else 1
            if seen.aimed and (rate < 1 or seen.aimed == seen.count):
                rate = seen.slow_step_rate  # aimed traces meet it more often than steps do
            # Steps that could not be followed up, as in epochs of one step, may still agree.
            always = rate == 1 and (seen.count > len(seen.first) or self.end is not None)
            result.append(SeenWork(seen.work, frozenset(seen.first), seen.recurs or always, rate))
        return result

    def syncs_of_each_step(self, mode: Mode) -> list[Sync]:
        """The syncs of the latest traced step that every other one has had too."""
        trace = self.traces.get(mode)
        syncs = (trace and trace.syncs) or ()
        return [sync for sync in syncs if (sync.site, sync.inside) in self._common_syncs[mode]]

    def _forget_utilization(self) -> None:
        """Its source has been given up: it could not be trusted, or the driver has taken over."""
        for totals in (self.warm_up, self.steady, self.latest.totals):
            totals.measured_s = 0
            totals.busy_s = 0
            totals.gpu_use = replace(totals.gpu_use, measured_s=0, busy_s=0)
        self.uses = {name: replace(use, measured_s=0, busy_s=0) for name, use in self.uses.items()}

    def _check_for_stuck_driver(self, window: Window) -> None:
        """Leave the utilization out for as long as it is 0%, once the GPU is seen to work."""
        self._has_read_busy |= window.busy_s > 0 or any(use.busy_s for use in window.cards)
        if self._has_read_busy:
            self.util_is_stuck = False
        elif self.util_is_stuck or (self.steady.measured_s and _has_queued_work(self.steady)):
            self.util_is_stuck = True
            self._forget_utilization()

    def _add_window(self, window: Window) -> None:
        has_lost_estimate = self.util_is_estimate and not window.util_is_estimate
        if has_lost_estimate or (window.util_held_up and not self.util_held_up):
            self._forget_utilization()
        (self.warm_up if window.warm_up else self.steady).add(window)
        if not window.warm_up:
            stretch = self.latest.totals
            self.latest.add(window)
            if self.latest.totals is not stretch:
                self.latest_waits = Waits()
        self.elapsed_s = window.end_s
        self.suspended_s += window.suspended_s
        self.util_is_estimate = window.util_is_estimate
        self.had_estimate |= window.util_is_estimate
        self.util_held_up |= window.util_held_up
        for use in window.cards:
            self.uses[use.label] = add_uses(self.uses.get(use.label, GpuUse(use.label)), use)
        self._check_for_stuck_driver(window)
        if now := window.allocator:
            if self.allocator and not window.warm_up:
                self.steady_retries += max((now.retries or 0) - (self.allocator.retries or 0), 0)
            self.allocator = now
        self.reserved_bytes = highest(self.reserved_bytes, reserved_bytes(window))
        self.peak.add(window)
        self.steady_peak.add_steady(window)
        self._epoch_peak.add(window)
        # With unified memory the capacity is this process's allowance, from which others take none.
        has_own_memory = not any(gpu.unified_memory for gpu in self.gpus)
        if has_own_memory and (outside := _outside_pool(window)) is not None:
            self.outside_pool.append(outside)
        if window.ram:
            self.ram.add(window.ram, window.warm_up)
        for point in window.after_steps:
            self.in_epochs[-1].add(point)
        for moment in window.moments:
            self.chart.add(replace(moment, util_pct=None) if self.util_is_stuck else moment)

    def _add_epoch(self, epoch: Epoch) -> None:
        is_lower_bound = epoch.peak_is_lower_bound or self._epoch_peak.is_lower_bound
        self.epochs.add(replace(epoch, peak_is_lower_bound=is_lower_bound))
        self._epoch_peak = Peak()
        self.had_peak_bound |= is_lower_bound
        self.leads |= epoch.of_job
        self.ram.end_epoch()
        if points := self.in_epochs[-1].items():
            self.across_epochs.add(points[-1])
            self.in_epochs.append(Thinned(_MAX_POINTS))

    def _add_pooled(self, pooled: Pooled) -> None:
        self.ram.run_ends = pooled.ram
        self.call_loop = pooled.call_loop
        if pooled.sum:
            self.pooled = Totals()
            self.pooled.add(pooled.sum)
            self.pooled_runs = pooled.runs

    def _add_placement(self, placement: Placement) -> None:
        self.placement = placement
        # A device map leaves layers on disk also where nothing computes on a GPU.
        strays = [
            stray for stray in placement.strays if placement.devices or not stray.by_device_map
        ]
        self.on_gpu |= bool(placement.gpu_bytes or strays)
        worst = self.worst_placement
        if worst is None or _stray_bytes(placement) >= _stray_bytes(worst):
            self.worst_placement = placement

    def _add_trace(self, trace: Trace) -> None:
        if trace.unseen and trace.unseen not in self.unseen and len(self.unseen) < _MAX_KEPT:
            self.unseen.append(trace.unseen)
        mode = trace.mode
        before = self._traced[trace.mode]
        if trace.on_gpu_pct is not None:
            self._add_counts(trace)
        if not trace.static and (trace.work or trace.on_gpu_pct is not None):
            self._traced[mode] += 1
            self._bursts[mode] += not trace.follow_up
        for key, work in {work.key: work for work in trace.work}.items():
            if key not in self._sightings and len(self._sightings) >= _MAX_KEPT:
                continue
            seen = self._sightings.setdefault(key, _Sightings(work))
            times = [s for s in (seen.work.seconds, work.seconds) if s is not None]
            # A validation step has no backward pass, so its copies are not the whole of it.
            fuller = seen.work if mode == "validation" and "train" in seen.first else work
            # A graph's time is that of several runs already.
            least_s = min(times, default=None)
            seen.work = fuller if trace.static else replace(fuller, seconds=least_s)
            seen.first.setdefault(mode, before)
            seen.count += 1
            seen.recurs |= trace.static or seen.burst == (mode, self._bursts[mode])
            seen.burst = (mode, self._bursts[mode])
            if trace.slow_step_rate:
                seen.aimed += 1
                seen.slow_step_rate = trace.slow_step_rate
                seen.recurs |= seen.aimed > 1

    def _add_counts(self, trace: Trace) -> None:
        """Keep the trace as its mode's usual one. A slow step's CPU ops count by its rate."""
        if trace.syncs is not None:
            places: set[object] = {(sync.site, sync.inside) for sync in trace.syncs}
            self._common_syncs[trace.mode] = self._common_syncs.get(trace.mode, places) & places
        slow = self.slow_trace
        if trace.slow_step_rate and trace.mode in self.traces:
            if slow is None or (trace.cpu_ops, trace.gpu_ops) > (slow.cpu_ops, slow.gpu_ops):
                slow = self.slow_trace = trace
            trace = self._usual[trace.mode]
        self._usual[trace.mode] = trace
        if slow and slow.slow_step_rate and slow.mode == trace.mode:
            extra = slow.slow_step_rate * max(slow.cpu_ops - trace.cpu_ops, 0)
            trace = replace(trace, cpu_ops=trace.cpu_ops + extra)
        self.traces[trace.mode] = trace


def reserved_bytes(window: Window) -> int | None:
    """The allocator's pool, without CUDA's context. None if its size is not known."""
    allocator = window.allocator
    if allocator is None or allocator.reserved_bytes is not None:
        return allocator.reserved_bytes if allocator else None
    # A pool that is taken up front is as large as its limit, if the driver shows that it was taken.
    held = sum(use.own_bytes or (use.used_bytes or 0) - use.strangers_bytes for use in window.cards)
    limit = allocator.limit_bytes
    return limit if allocator.preallocates and limit and held >= limit else None


def _has_queued_work(stretch: Totals) -> bool:
    """Whether samples often found work in the stream or, with none to ask, the host blocked."""
    stacks = stretch.stacks.values()
    if stretch.queue_seen:
        queued_s = sum(stack.seconds - stack.idle_s for stack in stacks)
    else:
        syncs = ("sync", "explicit-sync")
        queued_s = sum(s.seconds for s in stacks if s.activity in syncs or s.phase == "transfer")
    sampled_s = sum(stack.seconds for stack in stacks)
    return sampled_s >= LIMITS.min_sampled_s and queued_s >= _MIN_QUEUED_SHARE * sampled_s


def _outside_pool(window: Window) -> int | None:
    """What CUDA's context and other programs held. Without the pool's size, only the latter."""
    used = sum(use.used_bytes or 0 for use in window.cards)
    pool = reserved_bytes(window)
    if pool is None:
        pool = sum(use.own_bytes or 0 for use in window.cards) or None
    # The driver is read at other moments, so it may have missed a pool that came and went.
    return used - pool if used and pool is not None and used >= pool else None


def _stray_bytes(placement: Placement) -> tuple[int, int]:
    """The bytes that are off the GPU unasked, which count first, and then all of them."""
    strays = placement.strays
    return sum(s.bytes for s in strays if not s.offloaded), sum(s.bytes for s in strays)
