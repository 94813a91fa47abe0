"""How fast a slow pipeline makes batches, and how much faster each kind of change would make it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import asdict, replace

from ..records.base import Mode, Site
from ..records.setup import CACHE_FILL, Pipeline
from ..records.thresholds import LIMITS
from ..records.timing import LoaderLoad, PhaseTime, StackTime
from .idle_time import IdleTimeModel
from .samples import Sampled, function_of, hottest, is_under

# Work that uses less than this share of the cores it could is waiting, not computing.
MIN_COMPUTING_SHARE = 0.30
MAX_ADVISED_WORKERS = 32
# A line dominates a loader from this share of its time.
MIN_LINE_SHARE = 0.50


class SlowLine(NamedTuple):
    """The user's line on which most of the making of batches was seen."""

    site: Site
    library: str | None  # that it calls
    share: float


class InputSupply:
    """The supply of one mode's batches. Times are seconds of the stretch that `timing` covers.

    Args:
        phases: in which the wait was timed. There are none if it was inferred.
        wait_s: what removing the whole wait would give back.

    Attributes:
        pipeline: the loader that is waited for.
        cycle_s: the time of these batches, with their steps.
        making_s: the time that one worker takes to make them.
        cores_in_use: by the training process and its workers; None if that was not measured.
    """

    def __init__(
        self, timing: IdleTimeModel, mode: Mode, phases: Sequence[PhaseTime], wait_s: float
    ) -> None:
        steady = timing.steady
        self.timing = timing
        self.phases = phases
        self.wait_s = wait_s
        self.load = steady.loader or LoaderLoad()
        self.cores = timing.run.start.cores or 1
        samples = timing.samples_in("input", mode) if phases else []
        self._samples = [sample for sample in samples if sample.stack.owner != CACHE_FILL]
        self.pipeline = pipeline = _waited_for(timing.run.pipeline(mode), self._samples)
        self.workers = pipeline.workers or 0
        fetch_s = sum(phase.seconds for phase in phases)
        if mode == "train":
            per_step = pipeline.batches_per_step or 1
            steps, self.cycle_s = recurring_steps(timing)
            self.batches = steps * per_step
            self.batch_wait_s = fetch_s / batches_made_between_steps(timing) / per_step
        else:
            self.batches = max(sum(phase.waits for phase in phases), 1)
            self.batch_wait_s = fetch_s / self.batches
            self.cycle_s = steady.validation_s
        fetch_s = self.batch_wait_s * self.batches or wait_s
        self.cycle_s = max(self.cycle_s, fetch_s)
        # A loader that works beside the steps and cannot keep up is at work all the time.
        in_background = works_in_background(timing, pipeline)
        self.making_s = self.cycle_s * max(self.workers, 1) if in_background else fetch_s
        self.cores_in_use = self._cores_in_use()

    @property
    def arrival_s(self) -> float:
        """How long a batch takes to arrive, also where some were fetched for steps yet to come."""
        at_once = self.pipeline.steps_per_fetch
        waits = sum(phase.waits for phase in self.phases)  # one a batch, if all of them are slow
        if at_once and waits and not self.workers and abs(waits - self.batches) <= at_once + 1:
            return sum(phase.seconds for phase in self.phases) / waits
        return self.batch_wait_s

    @property
    def sample_s(self) -> float | None:
        """How long one sample takes to make, if the size of a batch is known."""
        size = self.pipeline.batch_size
        return self.making_s / self.batches / size if size else None

    @property
    def mostly_waits(self) -> bool:
        """Whether making a batch was seen to leave the CPU idle, as a network or a disk does."""
        if self.workers and self.load.seconds:
            could_s = self.load.seconds * min(self.cores, self.workers)
            return self.load.cpu_s < MIN_COMPUTING_SHARE * could_s
        if self.cores_in_use is None:
            return False
        could_s = min(self.making_s, self.cycle_s * self.cores)
        return self.cores_in_use * self.cycle_s < MIN_COMPUTING_SHARE * could_s

    @property
    def repeated_share(self) -> float:
        """The share of the fit's batches that come after the first pass; 1 if that is not known."""
        run = self.timing.run
        epochs = self.pipeline.planned_epochs
        if epochs and run.epochs and run.end and run.end.outcome == "finished":
            epochs = min(epochs, len(run.epochs))  # it may have stopped early
        passes = self.pipeline.passes(epochs)
        return max(1 - 1 / passes, 0) if passes else 1

    def workers_to_keep_up(self) -> int:
        """How many workers would keep up with the GPU, given a core for each."""
        idle_share = self.timing.idle_share
        busy_s = 0 if idle_share is None else self.cycle_s * (1 - idle_share)
        others_s = max(busy_s, self.cycle_s - self.wait_s, LIMITS.min_wait_s * self.batches)
        enough = math.ceil(round(self.making_s / others_s, 2)) + 1
        return min(max(enough, self.workers + 1), MAX_ADVISED_WORKERS)

    def useful_workers(self) -> int:
        """The same, as far as the cores allow. Workers that wait need no core each."""
        if self.mostly_waits:
            return self.workers_to_keep_up()
        spare = self.cores - 1 if self.cores > 2 else self.cores  # training needs one too
        return min(self.workers_to_keep_up(), max(spare, self.workers + 1), self.cores)

    def gain_with_workers_s(self, workers: int) -> float:
        """The time given back by making batches ahead on this many workers.

        No number of them gets the CPU's work done sooner than all the cores together can. Where
        that work was not measured, the whole wait is the bound.
        """
        if self.cores_in_use is None:
            return self.wait_s
        new_hand_over = self.pipeline.kind == "dataloader" and not self.workers
        hand_over_s = LIMITS.min_wait_s * self.batches if new_hand_over else 0
        cpu_s = self.cycle_s * self.cores_in_use + hand_over_s
        shortest_s = max((self.making_s + hand_over_s) / workers, cpu_s / self.cores)
        return min(max(self.cycle_s - shortest_s, 0), self.wait_s)

    def gain_with_prefetch_s(self) -> float:
        """The time given back by making a batch during the step before it."""
        return min(self.cycle_s - self.making_s, self.wait_s)

    def gain_with_longer_queue_s(self) -> float:
        """The time given back if the workers could make all that the loop takes in one go.

        They rest once their queue is full, so the wait is the time that the other batches take.
        """
        burst = self.pipeline.burst
        ready = self.workers * (self.pipeline.prefetch_factor or 0)
        if not 0 < ready < burst:
            return 0
        making_s = self.batch_wait_s * self.batches * burst / (burst - ready)
        return min(max(self.cycle_s - making_s, 0), self.wait_s)

    def gain_if_cheaper_s(self, part: float) -> float:
        """The time given back if making a batch lost this part of its time."""
        saved_s = part * self.making_s / max(self.workers, 1)
        if whole_s := self.timing.gain_s(self.phases):
            part_of_fetch = min(saved_s / (self.batch_wait_s * self.batches), 1)
            return self.wait_s * self.timing.gain_s(self.phases, part_of_fetch) / whole_s
        return min(saved_s, self.wait_s)

    def slowest_line(self) -> SlowLine | None:
        """Seen on the training thread, or else on the threads that make batches for it."""
        own = [sample for sample in self._samples if _is_in_dataset(sample, self.pipeline)]
        total_s = sum(phase.seconds for phase in self.phases)
        if not own:
            own = [Sampled(stack, stack.seconds, 0) for stack in self.load.stacks]
            own = [sample for sample in own if sample.stack.mode == self.pipeline.mode]
            total_s = self.load.python_s - sum(
                stack.seconds for stack in self.load.stacks if stack.mode != self.pipeline.mode
            )
        if not own or total_s < LIMITS.min_sampled_s:
            return None
        line = _slowest(own, total_s, lambda stack: stack.sites[0])
        if line.share >= MIN_LINE_SHARE and line.library:
            return line
        # The time may be spread over a helper of the user's that one line calls.
        caller = _slowest(own, total_s, self._line_in_method)
        is_spread = caller.share >= max(MIN_LINE_SHARE, line.share + LIMITS.warn_cost)
        return caller._replace(library=None) if is_spread else line

    def _line_in_method(self, stack: StackTime) -> Site:
        """The line of the dataset's method, if that is on the stack, or else the innermost."""
        method = self.pipeline.site and function_of(self.pipeline.site)
        return next((site for site in stack.sites if function_of(site) == method), stack.sites[0])

    def _cores_in_use(self) -> float | None:
        load = self.load
        own = load.own_cpu_s / load.own_s if load.own_s else None
        if self.workers and load.seconds:
            return load.cpu_s / load.seconds + (own or 0)
        return None if self.workers and self.pipeline.processes else own


def recurring_steps(timing: IdleTimeModel) -> tuple[int, float]:
    """The training steps that did not wait for a cache to fill, at least one, and their time."""
    inputs = timing.phases_of("input", "train")
    fills = [phase for phase in inputs if phase.name == CACHE_FILL]
    steps = max(timing.steps - sum(phase.waits for phase in fills), 1)
    all_s = timing.steps * (timing.steady.step_s or 0)
    without_input_s = max(all_s - sum(phase.seconds for phase in inputs), 0)
    first_pass_s = sum(phase.seconds for phase in fills)
    first_pass_s += without_input_s * (1 - steps / max(timing.steps, 1))
    return steps, max(all_s - first_pass_s, 0)


def batches_made_between_steps(timing: IdleTimeModel) -> int:
    """The batches of those steps, less the ones that an epoch's start makes. At least one."""
    starts = timing.steady.epoch_starts
    ahead = starts + 1 if timing.run.pipeline("train").reads_ahead else 0
    return max(recurring_steps(timing)[0] - starts - ahead, 1)


def works_in_background(timing: IdleTimeModel, pipeline: Pipeline) -> bool:
    """Whether batches are made while steps run."""
    prefetch_is_added = timing.run.engine.prefetches_input and pipeline.kind != "tf.data"
    prefetches = prefetch_is_added if pipeline.prefetch is None else pipeline.prefetch
    return bool(pipeline.workers or prefetches)


def _waited_for(first: Pipeline, samples: Sequence[Sampled]) -> Pipeline:
    """Of several loaders, the one whose code the samples show, or whose workers they wait for."""
    if not (first.others and samples):
        return first
    pipelines = (first, *(replace(first, **asdict(other)) for other in first.others))

    def seconds_in(pipeline: Pipeline) -> float:
        if pipeline.workers:
            # Waiting for a queue is the framework's code, and so is collating a batch.
            return _seconds([s for s in samples if not any(is_under(s, p.site) for p in pipelines)])
        return _seconds([sample for sample in samples if is_under(sample, pipeline.site)])

    if any(not pipeline.workers and not pipeline.site for pipeline in pipelines):
        return first  # its samples cannot be told from a wait for workers
    return max(pipelines, key=seconds_in)


def _slowest(
    samples: Sequence[Sampled], total_s: float, line_of: Callable[[StackTime], Site]
) -> SlowLine:
    by_line: dict[Site, list[Sampled]] = defaultdict(list)
    for sample in samples:
        by_line[line_of(sample.stack)].append(sample)
    site, line = max(by_line.items(), key=lambda item: _seconds(item[1]))
    return SlowLine(site, hottest(line).stack.library, min(_seconds(line) / total_s, 1))


def _is_in_dataset(sample: Sampled, pipeline: Pipeline) -> bool:
    """A hand-written loop's own line, which calls torch for a batch, says nothing of the loader."""
    stack = sample.stack
    is_code = stack.activity == "code" and stack.library != "torch"
    return bool(stack.sites) and (is_code or is_under(sample, pipeline.site))


def _seconds(samples: Sequence[Sampled]) -> float:
    return sum(sample.seconds for sample in samples)
