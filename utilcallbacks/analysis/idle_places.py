"""Divides the GPU's idle time in a whole run among the places where it was measured."""

from typing import NamedTuple

from ..records.base import Component
from ..records.thresholds import LIMITS
from ..records.timing import PhaseKind, PhaseTime
from .idle_time import IdleTimeModel
from .samples import Sampled, idle_s

COMPILING = "compiling"
LAUNCHING = "launching kernels"
OTHER_RANKS = "waiting for other ranks"
UNEXPLAINED = "unexplained"

_PHASES: dict[PhaseKind, str] = {
    "input": "waiting for input",
    "transfer": "moving batches",
    "epoch-start": "starting epochs",
    "garbage-collection": "garbage collection",
    "loop": "the loop between steps",
}
_COMPONENTS: dict[Component | None, str] = {
    "optimizer": "the optimizer",
    "offloading": "offloading",
    "grad-scaler": "GradScaler",
    "progress-bar": "the progress bar",
    "replicas": "DataParallel's forward pass",
}


class IdleTime(NamedTuple):
    """Seconds in which the GPU had nothing to do."""

    where: str
    seconds: float
    place: PhaseTime | Sampled | None = None
    in_step: bool = False  # it is launching or unexplained, so a finding about the step may own it


def idle_times(timing: IdleTimeModel, whole_s: float) -> list[IdleTime]:
    """Where `whole_s` of idle time went. The parts add up to it."""
    run = timing.run
    share = 1 if timing.idle_share is None else timing.idle_share
    apart = _set_apart(timing)
    # The driver's readings are coarse, so the pauses that were timed exactly come first.
    steady_s = min(share * run.steady.seconds, max(whole_s - _total(apart), 0))
    around = _within(_around_steps(timing), steady_s)
    in_steps = _within(_in_steps(timing), steady_s - _total(around))
    times = [*_within(apart, whole_s), *_with_other_ranks(timing, [*around, *in_steps])]
    unexplained_s = steady_s - _total(around) - _total(in_steps)
    # The first steps and cuDNN's tuning keep the GPU busy for a part of their time.
    tuning = (totals.compiles.get("cudnn-autotune") for totals in (run.warm_up, run.steady))
    partly_busy = [
        IdleTime("warm-up", run.warm_up.seconds),
        IdleTime(COMPILING, sum(tuned.seconds or 0 for tuned in tuning if tuned)),
    ]
    times += _within(partly_busy, whole_s - _total(times) - unexplained_s)
    times.append(IdleTime(UNEXPLAINED, whole_s - _total(times), in_step=True))
    return [time for time in times if time.seconds > 0]


def _set_apart(timing: IdleTimeModel) -> list[IdleTime]:
    both = (timing.run.warm_up, timing.run.steady)
    compiles = (compiled for totals in both for compiled in totals.compiles.values())
    return [
        IdleTime(COMPILING, sum(c.seconds or 0 for c in compiles if c.cause != "cudnn-autotune")),
        IdleTime("the monitor's tracing", sum(totals.traced_s for totals in both)),
    ]


def _around_steps(timing: IdleTimeModel) -> list[IdleTime]:
    times = []
    for phase in timing.phases:
        if phase.kind == "transfer":  # the driver counts copies as busy
            continue
        samples = [
            sample
            for sample in timing.samples_in(phase.kind, phase.mode)
            if sample.stack.owner == phase.name
        ]
        # Events time only the longer visits. Samples see the rest.
        waited_s = max(phase.wait_s, idle_s(samples) if timing.steady.queue_seen else 0)
        if phase.kind == "loop":  # no hook says what runs there, so the user's lines are named
            lines = [IdleTime(_name(s), s.idle_s, s) for s in samples if s.stack.sites]
            times += _within(lines, waited_s)
            waited_s = max(waited_s - _total(lines), 0)
        elif _is_one_off(phase):
            times.append(IdleTime(f"{phase_name(phase)} (once)", phase.longest_wait_s))
            waited_s -= phase.longest_wait_s
        times.append(IdleTime(phase_name(phase), waited_s, phase))
    return times


def _in_steps(timing: IdleTimeModel) -> list[IdleTime]:
    """Without a stream to ask, only time outside the step's graph is known to be the host's."""
    seen = timing.steady.queue_seen
    times = [
        IdleTime(f"{_name(sample)} (once)", sample.idle_s)
        if sample in timing.one_offs and sample.stack.sites
        else IdleTime(_name(sample), sample.idle_s, sample, in_step=_launches(sample))
        for sample in timing.samples_in("step")
        if seen or sample.stack.inside != "graph"
    ]
    left_s = max(timing.step_idle_s - _total(times), 0)
    slow_step_s = (
        0 if timing.one_offs else min(timing.step_idle_s - timing.usual_step_idle_s, left_s)
    )
    times.append(IdleTime("one slow step", slow_step_s))
    if _launches_account_for(timing, left_s - slow_step_s):
        times.append(IdleTime(LAUNCHING, left_s - slow_step_s, in_step=True))
    return times


def _with_other_ranks(timing: IdleTimeModel, times: list[IdleTime]) -> list[IdleTime]:
    """Takes the time in collectives out of the launches and the loop, where its samples fall.

    NCCL's kernels keep the GPU busy meanwhile, which is ruled out if it was busy for less long.
    """
    run = timing.run
    held = run.waits.held if run.waits else {}
    if sum(held.values()) <= (1 - (timing.idle_share or 0)) * run.steady.seconds:
        return times
    places: dict[PhaseKind, str] = {"step": LAUNCHING, "loop": _PHASES["loop"]}
    for kind, where in places.items():
        own = [time for time in times if time.where == where]
        waited_s = min(held.get(kind, 0), _total(own))
        others = [time for time in times if time.where != where]
        times = [*others, *_within(own, _total(own) - waited_s), IdleTime(OTHER_RANKS, waited_s)]
    return times


def _launches_account_for(timing: IdleTimeModel, seconds: float) -> bool:
    """Whether a graph has enough ops to take this long to launch, and nothing else that could."""
    run = timing.run
    trace = run.traces.get("train")
    if run.engine.is_eager or trace is None or trace.launches is None:
        return False
    does_more = trace.work or trace.not_counted or not timing.steady.input_seen
    return not does_more and seconds <= timing.steps * trace.gpu_ops * LIMITS.max_graph_launch_s


def _is_one_off(phase: PhaseTime) -> bool:
    others_s = (phase.wait_s - phase.longest_wait_s) / max(phase.waits - 1, 1)
    is_most = phase.longest_wait_s > phase.wait_s / 2
    return is_most and phase.longest_wait_s > LIMITS.one_off_factor * others_s


def _launches(sample: Sampled) -> bool:
    stack = sample.stack
    return stack.activity in ("launch", "framework") or not stack.sites


def _name(sample: Sampled) -> str:
    stack = sample.stack
    if stack.phase == "step" and _launches(sample):
        return _COMPONENTS.get(stack.inside, LAUNCHING)
    return str(stack.sites[0])


def phase_name(phase: PhaseTime) -> str:
    """What the ledger calls a phase: a callback or a logger by its class."""
    if phase.kind == "checkpoint" and not phase.site and "Checkpoint" not in phase.name:
        return "saving checkpoints"
    name = phase.name.partition(".on_")[0] if phase.kind not in _PHASES else ""
    name = name or _PHASES.get(phase.kind, phase.kind)
    return f"{name} in validation" if phase.mode == "validation" else name


def _total(times: list[IdleTime]) -> float:
    return sum(max(time.seconds, 0) for time in times)


def _within(times: list[IdleTime], max_s: float) -> list[IdleTime]:
    """The times, all shortened alike if they add up to more than the driver allows."""
    scale = min(max(max_s, 0) / (_total(times) or 1), 1)
    return [time._replace(seconds=max(time.seconds, 0) * scale) for time in times]
