"""`input-bound` and `epoch-start-stall`: the GPU waits for batches."""

from ..analysis.idle_time import IdleTimeModel, Sampled, is_silenced, severity
from ..records.base import Mode, Site
from ..records.findings import Finding, at
from ..records.setup import Pipeline
from ..records.thresholds import LIMITS
from ..records.units import duration
from . import input_advice
from .attempt import Attempt
from .host_code import function_of, hottest


def input_findings(budget: IdleTimeModel, attempt: Attempt) -> list[Finding]:
    """The wait for an epoch's first batch is split into a batch's usual wait and the rest."""
    steady = budget.steady
    fetches = [p for p in budget.phases if p.kind == "input"]
    train = budget.wait_s(phase for phase in fetches if phase.mode == "train")
    validation = budget.wait_s(phase for phase in fetches if phase.mode == "validation")
    starting = budget.wait_s(phase for phase in budget.phases if phase.kind == "epoch-start")
    pipeline = _pipeline(budget, "train")
    epochs = steady.epoch_starts + 1
    usual = train / max(budget.steps - steady.epoch_starts, 1)
    if pipeline.workers and budget.share(train) >= LIMITS.warn_cost:
        usual = pipeline.workers * (steady.step_s or usual)  # nothing is prefetched yet
    stall = max(starting - 1.25 * usual * epochs, 0)
    stall = stall and starting - usual * epochs
    if not severity(budget.share(stall)):
        stall = 0
    if train:
        train += starting - stall
    mode: Mode = "validation" if validation > train else "train"
    waited_s = min(train + validation, budget.idle_s)
    found = [
        attempt("the input-bound rule", _input_bound, budget, mode, waited_s),
        attempt("the rule about a batch's transfer", _transfer, budget),
        attempt("the epoch-start-stall rule", _epoch_start, budget, pipeline, stall, epochs),
    ]
    return [finding for finding in found if finding]


def unseen_input(budget: IdleTimeModel) -> Finding | None:
    """A fetch inside a graph cannot be timed, but its idle time shows."""
    per_batch = budget.usual_step_idle_s / max(budget.steps, 1)
    cost = budget.share(budget.avoidable_step_idle_s)
    pipeline = _pipeline(budget, "train")
    hidden = not budget.steady.input_seen and pipeline.kind != "arrays"
    # Keras's own few milliseconds in each step look the same, unless they are much of the step.
    least_s = LIMITS.least_cpu_wait_s
    if cost >= LIMITS.small_steps_idle:
        least_s = 1.5 * LIMITS.least_wait_s
    # Python in the pipeline also holds the step's own Python up, so the fetch may not wait.
    contends = pipeline.python_stage and cost >= LIMITS.small_steps_idle
    if budget.run.start.engine == "torch":  # whose steps have much Python of their own
        fetches = (p for p in budget.phases if (p.kind, p.mode) == ("input", "train"))
        contends = contends and budget.share(budget.wait_s(fetches)) >= LIMITS.mention_cost
    if not hidden and contends:
        least_s = LIMITS.contended_step_s
    if not (hidden or contends) or per_batch < least_s or not (level := severity(cost)):
        return None
    cause, why, advice = input_advice.explain(budget, pipeline, per_batch)
    beside = "where batches are read too" if hidden else "while the pipeline is at work"
    message = (
        f"The GPU is idle for {duration(per_batch)} a batch inside the step, {beside}, so the wait "
        f"is inferred and not timed. {why}"
    )
    return Finding(
        code="input-bound",
        cause=cause,
        severity=level,
        message=message.strip(),
        advice=advice,
        cost=cost,
        **at(pipeline.site),
    )


def _pipeline(budget: IdleTimeModel, mode: Mode) -> Pipeline:
    return budget.run.pipelines.get(mode) or Pipeline(mode, "other")


def _input_bound(budget: IdleTimeModel, mode: Mode, waited_s: float) -> Finding | None:
    cost = budget.share(waited_s)
    if not (level := severity(cost)):
        return None
    pipeline = _pipeline(budget, mode)
    phase = next(p for p in budget.phases if p.kind == "input" and p.mode == mode)
    batches = budget.steps - budget.steady.epoch_starts if mode == "train" else phase.waits
    each = phase.seconds / max(batches, 1)
    load = budget.steady.loader
    resting = load is not None and load.cpu_s < LIMITS.cpu_bound / 2 * load.seconds
    if pipeline.processes and resting and each < LIMITS.hand_over_s:
        return None  # the workers keep up
    cause, why, advice = input_advice.explain(budget, pipeline, each)
    who = "The GPU waits for input" if budget.run.on_gpu else "Training waits for input"
    batch = "a batch" if mode == "train" else "a validation batch"
    in_loader = [
        s
        for s in budget.sampled
        if (s.stack.phase, s.stack.mode) == ("input", mode)
        # A hand-written loop's own line is on the stack too, and says nothing of the loader.
        and s.stack.sites
        and (s.stack.activity == "code" or _is_under(s, pipeline.site))
    ]
    own = sum(sample.seconds for sample in in_loader) > phase.seconds / 4
    site = hottest(in_loader).stack.sites[0] if own else pipeline.site
    if is_silenced(site, "input-bound"):
        return None
    return Finding(
        code="input-bound",
        cause=cause,
        severity=level,
        message=f"{who}: {batch} takes {duration(each)} to arrive. {why}".strip(),
        advice=advice,
        cost=cost,
        **at(site),
    )


def _is_under(sample: Sampled, function: Site | None) -> bool:
    return bool(function and function_of(function) in map(function_of, sample.stack.sites))


def _transfer(budget: IdleTimeModel) -> Finding | None:
    waited = budget.wait_s(phase for phase in budget.phases if phase.kind == "transfer")
    cost = budget.share(waited)
    if not budget.run.on_gpu or not (level := severity(cost)):
        return None
    pin = "" if _pipeline(budget, "train").pinned else "Set pin_memory=True on the DataLoader. "
    return Finding(
        code="input-bound",
        cause="batch-transfer",
        severity=level,
        message=f"Moving a batch to the GPU takes {duration(waited / budget.steps)}.",
        advice=f"{pin}Send less: keep images as uint8 and convert them on the GPU, and stack "
        "many small tensors into one.",
        cost=cost,
    )


def _epoch_start(
    budget: IdleTimeModel, pipeline: Pipeline, stall_s: float, epochs: int
) -> Finding | None:
    if pipeline.kind == "arrays":  # they need no starting, so the pause is the framework's own
        return None
    least_s = LIMITS.least_cpu_wait_s if pipeline.kind == "dataloader" else LIMITS.least_start_s
    if pipeline.kind in ("pydataset", "sequence") and pipeline.workers and not pipeline.processes:
        stall_s -= LIMITS.stop_threads_s * epochs
        least_s += LIMITS.least_start_s  # the threads start anew too
    cost = budget.share(stall_s)
    if not (level := severity(cost)) or stall_s / epochs < least_s:
        return None
    own = [
        s
        for s in budget.sampled
        if (s.stack.phase, s.stack.activity) == ("epoch-start", "code")
        and s.stack.sites
        and (pipeline.iterable or not _is_under(s, pipeline.site))
    ]
    site = hottest(own).stack.sites[0] if sum(s.idle_s for s in own) > stall_s / 3 else None
    if is_silenced(site, "epoch-start-stall"):
        return None
    cause, why, advice = input_advice.explain_start(pipeline, budget.steps / epochs, site)
    message = f"Each epoch waits {duration(stall_s / epochs)} for its first batch. {why}"
    return Finding(
        code="epoch-start-stall",
        cause=cause,
        severity=level,
        message=message.strip(),
        advice=advice,
        cost=cost,
        **at(site),
    )
