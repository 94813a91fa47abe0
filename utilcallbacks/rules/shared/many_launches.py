"""Gives a cost and a cure to each loop, hook or layer that launches many small kernels."""

from collections.abc import Iterator

from ...analysis.idle_time import severity
from ...analysis.ignoring import is_ignored_at
from ...analysis.platforms import platform_of
from ...analysis.run import Run
from ...analysis.samples import Sampled
from ...records.findings import Finding, at
from ...records.ops import LoopOver
from ...records.thresholds import LIMITS
from ..core.context import Candidate, Context
from .launching import MOST, Launcher, can_compile, launchers, launching_samples
from .ops import Wording
from .remainder import explained_share

LAUNCH_CAUSES = ("per-sample-loop", "python-loop", "unfused-optimizer", "many-launches")
# By what a loop runs over: what it does, and the cure.
_LOOPS: dict[LoopOver, Wording] = {
    "time-steps": Wording(
        "runs a recurrent cell for one time step at a time",
        "Give the whole sequence to nn.LSTM, nn.GRU or nn.RNN, which is one call.",
    ),
    "weights": Wording(
        "works on one weight at a time",
        "Work on the list of them at once: torch._foreach_lerp_ for an average, "
        "torch._foreach_norm for norms, or clip_grad_norm_, which returns the gradients' norm.",
    ),
    "optimizer": Wording(
        "updates one weight at a time",
        "Pass fused=True to the optimizer, or foreach=True if it has no fused form.",
    ),
    "groups": Wording(
        "updates one small parameter group at a time",
        "Merge the parameter groups that have the same settings.",
    ),
}
# The cures where torch's foreach ops only loop over the list.
_WITHOUT_FOREACH: dict[LoopOver, str] = {
    "weights": "Do it less often, or on one tensor of all the weights (parameters_to_vector).",
    "optimizer": "Pass fused=True to the optimizer, or use one that takes it, such as AdamW.",
}


def launch_candidates(context: Context, code: str) -> Iterator[Candidate]:
    """A candidate for each costly place, unless a setting explains the idle time."""
    run = context.run
    timing = context.timing
    if not run.on_gpu or any(candidate.explains_whole_step for candidate in context.candidates):
        return
    for launcher in launchers(run):
        place = launcher.launches
        # The fix leaves one turn in each call of a loop.
        part = 1 - place.calls / place.loops if place.loops > place.calls else 1
        if run.engine.is_eager:
            samples, seconds = _sampled_gain(context, launcher, part)
        else:
            left_s = timing.avoidable_step_idle_s - explained_share(context) * timing.wall_s
            samples, seconds = [], launcher.share * part * left_s
        cost = timing.share(seconds)
        is_brief = seconds < LIMITS.min_wait_s / 2 * timing.steps and launcher.share < MOST
        if not (level := severity(cost)) or is_brief or is_ignored_at(code, place.site):
            continue
        cause, (message, advice) = _describe(run, launcher)
        finding = Finding(
            code=code,
            cause=cause,
            severity=level,
            message=message,
            advice=advice,
            layer=place.layer,
            cost=cost,
            # Batched kernels also take less of the GPU's own time, which counts as busy.
            cost_is_lower_bound=cause in ("per-sample-loop", "python-loop"),
            **at(place.site),
        )
        yield Candidate(finding, samples=samples, explains_step=True)


def _sampled_gain(context: Context, launcher: Launcher, part: float) -> tuple[list[Sampled], float]:
    """The place's samples, and the seconds given back if it lost `part` of its time."""
    timing = context.timing
    place, trace = launcher
    launching = launching_samples(context)
    if place.over in ("optimizer", "groups"):
        # A fused optimizer still runs Python for each weight, so only its ops' time goes.
        own = [
            s for s in launching if (s.stack.inside, s.stack.activity) == ("optimizer", "launch")
        ]
        return own, timing.gain_s(own, part)
    # The reads and the Python in a loop over samples go with it, and get no findings of their own.
    pool = timing.samples_in("step") if launcher.is_per_sample else launching
    own = [sample for sample in pool if any(map(launcher.holds, sample.stack.sites))]
    # Its launches away from its own lines have their share of the samples that they are among.
    others = [s for s in launching if s.stack.mode == "train" and s not in own]
    share = launcher.share
    if trace.slow_step_rate or (place.lines and not place.backward):
        others = []
    elif trace.launches is None:  # the loop over samples made nearly all of them
        others = [sample for sample in others if sample.stack.activity == "launch"]
    elif place.lines:
        others = [sample for sample in others if sample.stack.inside == "backward"]
        share = place.backward / max(trace.backward_ops, place.backward)
    own_s = sum(sample.seconds for sample in own)
    others_s = sum(sample.seconds for sample in others)
    part *= (own_s + share * others_s) / (own_s + others_s or 1)
    return own + (others if share >= MOST else []), timing.gain_s(own + others, part)


def _describe(run: Run, launcher: Launcher) -> tuple[str, Wording]:
    """The cause, the message and the advice for a place."""
    place = launcher.launches
    compiler = run.engine.compile_option if can_compile(run) else None
    step = "a slow step's" if launcher.trace.slow_step_rate else "the step's"
    launches = f"launches {place.count:,} of {step} {launcher.trace.gpu_ops:,} GPU ops"
    if launcher.is_per_sample:
        message = "This takes the batch apart, and launches tiny kernels for one sample at a time."
        advice = f"Apply the ops to the whole batch at once, or use {run.engine.vectorize_call}."
        return "per-sample-loop", Wording(message, advice)
    if place.over:
        does, cure = _LOOPS[place.over]
        if not platform_of(run).has_foreach_kernels:
            cure = _WITHOUT_FOREACH.get(place.over, cure)
        cause = "python-loop" if place.over in ("time-steps", "weights") else "unfused-optimizer"
        return cause, Wording(f"{place.inside or 'This loop'} {does}, and {launches}.", cure)
    if place.is_hook:
        who = f"A hook in {place.inside}" if place.inside else "This hook"
        advice = "Have it do its work less often, or remove it."
        return "many-launches", Wording(
            f"{who} runs {place.loops:,} times, and {launches}.", advice
        )
    if place.inside or place.loops == 1:
        who = f"The call of {place.inside}" if place.inside else "This code"
        fewer = f"fuse its ops with {compiler}" if compiler else "write it with fewer, larger ops"
        advice = f"Call it less often if you can, or {fewer}."
        return "many-launches", Wording(f"{who} {launches}.", advice)
    others = f"a larger batch, or {compiler}" if compiler else "or a larger batch"
    advice = (
        "Do the work of all its turns at once, with batched ops. If each turn needs the one "
        f"before, use a built-in LSTM or GRU, {others}."
    )
    turns = f"{place.loops:,} turns" + (f" in its {place.calls:,} calls" if place.calls > 1 else "")
    return "python-loop", Wording(f"This loop has {turns}, and {launches}.", advice)
