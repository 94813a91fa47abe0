"""The host's time in launching ops, and the places that launch many of them."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ...analysis.ignoring import is_ignored_at
from ...analysis.op_costs import samples_of
from ...analysis.platforms import platform_of
from ...analysis.run import Run
from ...analysis.samples import Sampled
from ...records.base import Site
from ...records.ops import Launches, Trace
from ...records.thresholds import LIMITS
from ..core.context import Context

# A loop or a hook with this share of a step's launches can cost enough for a warning.
MIN_REPEATED_SHARE = 0.15
MIN_REPEATS = 4
# Code that runs once a step stands out only with most of them, as any layer has its share.
MOST = 0.5
# An ordinary layer of a graph, such as attention, has fewer ops than this with its gradients.
MIN_UNROLLED_OPS = 200
# A loop whose extent was not recorded is taken to be these lines around its own.
_LINES_BEFORE = 2
_LINES_AFTER = 10
# A batch whose size neither the graph nor the pipeline gives is taken to have this many samples.
_SMALL_BATCH_SIZE = 8
# Several times what a framework takes to start a step, and to launch one op from Python. Time
# beyond that is something else.
MAX_START_S = 0.005
MAX_EAGER_LAUNCH_S = 0.0005


class Launcher(NamedTuple):
    """One place that launches many ops, with the trace that showed it."""

    launches: Launches
    trace: Trace

    @property
    def share(self) -> float:
        """Of the step's launches."""
        return min(self.launches.count / max(self.trace.gpu_ops, 1), 1)

    @property
    def is_per_sample(self) -> bool:
        """Whether it is the loop that takes the batch apart."""
        site = self.trace.per_sample_loop
        is_there = site is not None and (site == self.launches.site or self.holds(site))
        return is_there and self.launches.over is None

    def holds(self, site: Site) -> bool:
        """Whether `site` is one of its own lines."""
        own, lines = self.launches.site, self.launches.lines
        return bool(own and lines and own.file == site.file and lines[0] <= site.line <= lines[1])


def can_compile(run: Run) -> bool:
    """Whether to advise the engine's compiler. An eager engine's is not on every platform."""
    return not run.engine.is_eager or platform_of(run).compiles


def launchers(run: Run) -> list[Launcher]:
    """The places that stand out, in a usual step or only in a slow one that recurs."""
    usual = list(_standing_out(run, run.traces.get("train")))
    known = {(one.launches.site, one.launches.inside) for one in usual}
    occasional = [
        one
        for one in _standing_out(run, run.slow_trace)
        if one.launches.lines and (one.launches.site, one.launches.inside) not in known
    ]
    return usual + occasional


def launching_samples(context: Context) -> list[Sampled]:
    """The samples in which the step launched ops, less those that have another finding.

    The Python around a model's ops is a part of launching them.
    """
    timing = context.timing
    taken = {sample for candidate in context.candidates for sample in candidate.samples}
    works = (work for group in context.op_groups for work in group.works)
    taken.update(sample for work in works for sample in samples_of(timing, work))
    # DataParallel's threads are neither traced nor sampled, so they may be running anything.
    seen = (sample for sample in timing.samples_in("step") if sample.stack.inside != "replicas")
    samples = [sample for sample in seen if sample not in taken]
    launching = [s for s in samples if s.stack.activity in ("launch", "framework")]
    lines = {sample.stack.sites[:1] for sample in launching}
    # With no traced step, a line that launches an op cannot be told from one that does not.
    return launching + [
        sample
        for sample in samples
        if sample.stack.activity == "code" and not is_ignored_at("host-code", *sample.stack.sites)
        if sample.stack.sites[:1] in lines or not (context.run.traces or sample.stack.library)
    ]


def exceeds_launching(context: Context, idle_s: float) -> bool:
    """Whether the GPU idles for far longer than the launches that were counted could take."""
    run = context.run
    trace = run.traces.get("train")
    if trace is None or (run.engine.is_eager and (trace.launches is None or trace.unseen)):
        return False
    launch_s = MAX_EAGER_LAUNCH_S if run.engine.is_eager else LIMITS.max_graph_launch_s
    # A graph that reads its own batches is started once for several steps.
    starts = 1 if context.timing.steady.input_seen else 1 / trace.steps_per_execution
    ops = _for_each_sample(run, trace).gpu_ops
    return idle_s > context.timing.steps * (starts * MAX_START_S + launch_s * ops)


def _for_each_sample(run: Run, trace: Trace) -> Trace:
    """The trace with its loop over the samples counted in full, if its length is open."""
    size = run.pipeline(trace.mode).batch_size or _SMALL_BATCH_SIZE
    places = list(trace.launches or ())
    for index, place in enumerate(places):
        if place.in_open_loop and Launcher(place, trace).is_per_sample:
            more = place.in_open_loop * (size - 1)
            places[index] = replace(place, count=place.count + more, loops=place.loops * size)
            return replace(trace, gpu_ops=trace.gpu_ops + more, launches=tuple(places))
    return trace


def _standing_out(run: Run, trace: Trace | None) -> Iterator[Launcher]:
    if trace is None:
        return
    trace = _for_each_sample(run, trace)
    if trace.launches is None and (site := trace.per_sample_loop):
        lines = (site.line - _LINES_BEFORE, site.line + _LINES_AFTER)
        ops = trace.gpu_ops  # a loop over the samples makes nearly all, and backward about half
        yield Launcher(Launches(ops, site, loops=ops, lines=lines, backward=ops // 2), trace)
    for launches in trace.launches or ():
        launcher = Launcher(launches, trace)
        is_librarys = launches.inside and not (launches.over or launches.is_hook)
        if launches.loops >= MIN_REPEATS and not is_librarys:
            stands_out = launcher.share >= MIN_REPEATED_SHARE
        else:
            is_large = run.engine.is_eager or launches.count >= MIN_UNROLLED_OPS
            is_named = bool(launches.site or launches.layer)
            stands_out = launcher.share >= MOST and is_large and is_named
        if stands_out:
            yield launcher
