"""The GPU waits for checkpoints, loggers, callbacks or other work around the steps.

The finding names the callback, the logger or the line.

## Why it matters

No step is launched while the training loop does something else, so the GPU runs out of work.

## How to fix it

Do that work less often, or in the background.

Before, in Lightning:

```python
checkpoint = ModelCheckpoint(every_n_train_steps=10)
```

After:

```python
checkpoint = ModelCheckpoint(train_time_interval=timedelta(minutes=30))
```

Before, in Keras:

```python
checkpoint = keras.callbacks.ModelCheckpoint("model.keras", save_freq=10)
```

After:

```python
checkpoint = keras.callbacks.ModelCheckpoint("model.keras", save_freq="epoch")
```

With Hugging Face's Trainer, raise `save_steps`, `logging_steps` or `eval_steps` in
`TrainingArguments`.

## When it is reported

It is a warning if it costs 10% of the training time, and info from 5%. All checkpoints are added up
into one finding, and each other callback or logger has its own.

## Causes

- `checkpoint`: the GPU waits while a checkpoint is saved. Save less often, save only the weights,
  or write to a local disk.
- `logging`: the GPU waits for a logger. Log less often, and log smaller things.
- `callback`: the GPU waits for a callback. Run it less often or in the background, or refresh a
  progress bar less often. In Keras, a hook at the end of each batch turns asynchronous dispatch
  off. Set `async_safe = True` on the callback if it may run on another thread.
- `validation`: validation takes at least as long as the training steps, even if the GPU is busy
  with it. Validate less often, or on less data.
- `garbage-collection`: the code calls `gc.collect()`, or Python has made at least four full
  collections by itself. Drop the call, or call `gc.freeze()` once the model and data are set up.
- `empty-cache`: the code calls `empty_cache()` again and again, and the next step has to allocate
  that memory again. Drop the call.

## How to silence it

If the finding names a line of yours, put a comment there:

```python
torch.save(model.state_dict(), path)  # utilcallbacks: ignore[loop-overhead]
```
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from ..analysis.idle_time import IdleTimeModel, severity
from ..analysis.ignoring import is_ignored_at
from ..analysis.platforms import platform_of
from ..analysis.run import Run
from ..analysis.samples import Sampled, hottest, idle_s, recurs
from ..records.base import Site
from ..records.findings import Finding, at
from ..records.timing import Activity, PhaseKind, PhaseTime
from ..records.units import duration
from .core.context import Candidate, Context, total_cost
from .core.rule import Check, Rule, Stage, Subject
from .core.settling import Progress, when_cost_is_clear
from .shared.between_epochs import between_epochs

CODE = "loop-overhead"
# Validation keeps the GPU busy and is wanted, until it has this share of the steps' time.
MIN_VALIDATION_SHARE = 0.50
# Imports and set-up leave garbage for the first few automatic collections.
MIN_AUTOMATIC_COLLECTIONS = 4

# The kind of a hook's phase is also its cause.
_HOOKS = ("checkpoint", "logging", "callback")
_CAUSE_OF_ACTIVITY: dict[Activity, str] = {"saving": "checkpoint", "logging": "logging"}


def check_hooks(context: Context) -> Iterator[Candidate]:
    """Find slow checkpoints, loggers and callbacks. All the checkpoints are one finding."""
    timing = context.timing
    groups: dict[tuple[str, str], list[PhaseTime]] = defaultdict(list)
    for phase in timing.phases:
        if phase.kind in _HOOKS:
            owner = "" if phase.kind == "checkpoint" else phase.name.partition(".")[0]
            groups[phase.kind, owner].append(phase)
    found = [one for phases in groups.values() for one in _slow_hook(timing, phases)]
    found += [one for activity in _CAUSE_OF_ACTIVITY for one in _called_by_step(timing, activity)]
    saves = [candidate for candidate in found if candidate.cause == "checkpoint"]
    if len(saves) > 1:
        found = [candidate for candidate in found if candidate not in saves]
        found.append(_added_up(saves))
    return iter(found)


def _slow_hook(timing: IdleTimeModel, phases: list[PhaseTime]) -> Iterator[Candidate]:
    """The candidate for one callback's or logger's phases, which are of one kind."""
    waited_s = timing.gain_s(phases)
    # A hook that only waits, as a progress bar does, is a sync and not slow itself.
    if not severity(timing.share(min(waited_s, sum(phase.wait_s for phase in phases)))):
        return
    kind = phases[0].kind
    names = {phase.name for phase in phases}
    samples = [sample for sample in timing.samples_in(kind) if sample.stack.owner in names]
    activity = _main_activity(samples)
    if activity == "empty-cache":
        return  # that finding names the very line
    cause = _CAUSE_OF_ACTIVITY.get(activity, kind) if kind == "callback" else kind
    worst = max(phases, key=lambda phase: phase.wait_s)
    name = worst.name
    if kind == "checkpoint":  # the callback says more than the function that it calls
        hooks = (phase for phase in phases if phase.site or "Checkpoint" in phase.name)
        name = max(hooks, key=lambda phase: phase.wait_s, default=worst).name.partition(".on_")[0]
    own = [sample for sample in samples if sample.stack.sites and sample.idle_s]
    each = duration(worst.wait_s / max(worst.waits, 1))
    stops = "the GPU" if timing.run.on_gpu else "training"
    what = f"Saving a checkpoint ({name})" if cause == "checkpoint" else name
    yield from _if_costly(
        cause=cause,
        cost=timing.share(waited_s),
        message=f"{what} stops {stops} for {each} each time, {worst.waits} times so far.",
        advice=_hook_advice(timing.run, worst, cause, activity),
        site=hottest(own).stack.sites[0] if own else worst.site,
        op=name,
        samples=samples,
        phases=phases,
    )


def _hook_advice(run: Run, phase: PhaseTime, cause: str, activity: Activity) -> str:
    """A framework's settings are named only for its own checkpoints and loggers."""
    framework = run.framework
    if cause != "callback":
        options = {"checkpoint": framework.checkpoint_option, "logging": framework.logging_option}
        return _io_advice(cause, options.get(phase.kind))
    if framework.is_progress_bar(phase.name):
        return framework.refresh_advice
    option = framework.hook_options.get(phase.name.rpartition(".")[2])
    how = f" ({option})" if option else ""
    if activity == "launch":
        if not platform_of(run).has_foreach_kernels:
            return f"Run it less often{how}, or launch fewer and larger kernels."
        return (
            f"Run it less often{how}, or launch fewer kernels: torch._foreach_* ops work on a "
            "whole list of tensors at once."
        )
    return f"Run it less often{how}, or move its work to a background thread or process."


def _io_advice(cause: str, option: str | None = None) -> str:
    how = f" ({option})" if option else ""
    if cause == "checkpoint":
        return f"Save less often{how}, save only the weights, or write to a local disk."
    return f"Log less often{how}, and log fewer and smaller things."


def _main_activity(samples: Sequence[Sampled]) -> Activity:
    """The activity in which the GPU idled longest."""
    idle: dict[Activity, float] = defaultdict(float)
    for sample in samples:
        idle[sample.stack.activity] += sample.idle_s
    return max(idle, key=idle.__getitem__) if idle else "code"


def _called_by_step(timing: IdleTimeModel, activity: Activity) -> Iterator[Candidate]:
    """The candidate for saving or logging that the step itself calls, which only samples show."""
    samples = [sample for sample in timing.samples_in("step") if sample.stack.activity == activity]
    own = [sample for sample in samples if sample.stack.sites]
    if not recurs(own):
        return
    idle = idle_s(samples)
    cause = _CAUSE_OF_ACTIVITY[activity]
    hot = hottest(own).stack
    what = "Saving a checkpoint" if activity == "saving" else f"Logging with {hot.library}"
    yield from _if_costly(
        cause=cause,
        cost=timing.share(timing.gain_s(samples)),
        message=f"{what} inside the step stops the GPU for {duration(idle / timing.steps)} a step.",
        advice=_io_advice(cause),
        site=hot.sites[0],
        samples=samples,
    )


def _added_up(candidates: Sequence[Candidate]) -> Candidate:
    """The costliest of these candidates, with the cost and the samples of them all."""
    cost = min(total_cost(candidates), 1)
    worst = max(candidates, key=lambda candidate: candidate.cost)
    return Candidate(
        replace(worst.finding, cost=round(cost, 4), severity=severity(cost) or "info"),
        samples=[sample for candidate in candidates for sample in candidate.samples],
        explains_step=any(candidate.explains_step for candidate in candidates),
        phases=[phase for candidate in candidates for phase in candidate.phases],
    )


def check_garbage_collection(context: Context) -> Iterator[Candidate]:
    """Find calls to `gc.collect`, whose phases have a name, and automatic full collections."""
    if not context.run.on_gpu:
        return
    timing = context.timing
    for phase in timing.phases_of("garbage-collection"):
        each = duration(phase.seconds / max(phase.waits, 1))
        if phase.name:
            message = f"gc.collect() takes {each} each time, {phase.waits} times so far."
            advice = "Drop the call, or make it far less often: tensors are freed without it."
        elif phase.waits >= MIN_AUTOMATIC_COLLECTIONS:
            message = f"Python has made {phase.waits} full garbage collections, of {each} each."
            advice = "Call gc.freeze() once the model and data are set up, so that it skips them."
        else:
            continue
        yield from _if_costly(
            cause="garbage-collection",
            cost=timing.share(timing.gain_s([phase])),
            message=message,
            advice=advice,
            site=phase.site,
            op=phase.name or None,
            phases=[phase],
        )


def check_empty_cache(context: Context) -> Iterator[Candidate]:
    """Find repeated calls to `empty_cache`."""
    timing = context.timing
    samples = [
        sample
        for sample in timing.sampled
        # Accelerate calls it for each weight that it loads.
        if sample.stack.activity == "empty-cache" and sample.stack.inside != "offloading"
    ]
    if not context.run.on_gpu or not recurs(samples):
        return
    hot = max(samples, key=lambda sample: sample.seconds).stack
    yield from _if_costly(
        cause="empty-cache",
        cost=timing.share(timing.gain_s(samples)),
        message="empty_cache() waits for the GPU, then frees memory that the next step asks for "
        "again.",
        advice="Drop the call: it gives this process no more memory.",
        site=hot.sites[0] if hot.sites else None,
        op="empty_cache",
        samples=samples,
    )


def check_validation(context: Context) -> Iterator[Candidate]:
    """Find validation whose own work takes longer than training."""
    if not context.run.on_gpu:
        return
    timing = context.timing
    steady = timing.steady
    backlog_s = timing.inferred.backlog_in_validation_s() if timing.inferred else 0
    validation_s = max(steady.validation_s - backlog_s, 0)
    # What the GPU waits for during validation is some other finding's.
    waits_s = sum(phase.wait_s for phase in timing.phases if phase.mode == "validation")
    in_steps = timing.samples_in("step", "validation")
    waits_s += idle_s(sample for sample in in_steps if sample.stack.activity == "code")
    own_s = validation_s - waits_s
    # Steps that the host has queued far ahead are counted, though the GPU has yet to run them.
    training_s = min(timing.steps * (steady.step_s or math.inf), timing.wall_s - own_s)
    if own_s <= 0 or own_s < MIN_VALIDATION_SHARE * (own_s + training_s):
        return
    each = duration(validation_s / max(steady.validations, 1))
    on_gpu_s = steady.validation_s + steady.timed_s  # also while a traced step waited for it
    framework = context.run.framework
    options = framework.validation_options
    if framework.validation_interval_option and steady.validations > steady.epoch_starts + 1:
        options = (framework.validation_interval_option, *options[1:])
    how = f" ({', '.join(options)})" if options else ""
    yield from _if_costly(
        cause="validation",
        cost=round(validation_s / max(timing.wall_s, on_gpu_s), 4),
        message=f"Validation takes longer than training: {each} each time.",
        advice=f"Validate far less often or on a part of the data{how}, and with larger batches.",
    )


def check_async_dispatch(context: Context) -> Iterator[Candidate]:
    """Find a batch-end hook that makes Keras wait for each step.

    Keras calls those hooks on the training thread only if one of them needs it to. With an eager
    engine, it waits for the GPU in each step anyway.
    """
    timing = context.timing
    if context.run.engine.is_eager or timing.idle_share is None:
        return
    hooks = (p for p in timing.phases if p.name.endswith(("on_batch_end", "on_train_batch_end")))
    hook = next((phase for phase in hooks if phase.site), None)
    reads = [phase for phase in timing.phases_of("loop") if timing.in_each_step(phase)]
    if not (hook and reads):
        return
    other_waits_s = sum(phase.wait_s for phase in timing.phases if phase.kind != "loop")
    yield from _if_costly(
        cause="callback",
        cost=timing.share(min(reads[0].seconds, timing.idle_s - other_waits_s)),
        message=f"{hook.name} makes Keras wait for each step's results before it starts the next.",
        advice="Set async_safe = True on the callback if it may run on another thread, or use "
        "on_train_batch_begin or on_epoch_end.",
        site=hook.site,
        op=hook.name,
        phases=reads,
    )


def check_between_epochs(context: Context) -> Iterator[Candidate]:
    """Find saving and logging between the epochs of a hand-written loop."""
    yield from between_epochs(
        context.timing,
        "saving",
        code=CODE,
        cause="checkpoint",
        waits_for="saving a checkpoint",
        advice=_io_advice("checkpoint"),
    )
    yield from between_epochs(
        context.timing,
        "logging",
        code=CODE,
        cause="logging",
        waits_for="logging with {whose}",
        advice=_io_advice("logging"),
    )


def _if_costly(
    *,
    cause: str,
    cost: float,
    message: str,
    advice: str,
    site: Site | None = None,
    op: str | None = None,
    samples: Sequence[Sampled] = (),
    phases: Sequence[PhaseTime] = (),
) -> Iterator[Candidate]:
    """Yield the candidate, unless its cost is not worth a finding or a comment drops it."""
    if not (level := severity(cost)) or is_ignored_at(CODE, site):
        return
    finding = Finding(
        code=CODE,
        cause=cause,
        severity=level,
        message=message,
        advice=advice,
        op=op,
        cost=cost,
        **at(site),
    )
    # Wherever `empty_cache` is called, the next step pays for allocating again.
    in_step = cause == "empty-cache" or any(sample.stack.phase == "step" for sample in samples)
    yield Candidate(finding, samples=samples, phases=phases, explains_step=in_step)


def _is_settled(finding: Finding, progress: Progress) -> bool:
    if finding.cause == "validation":
        return finding.severity == "warning" and progress.run.steady.validations > 1
    return when_cost_is_clear(finding, progress)


def _subject(finding: Finding) -> Subject:
    """One subject for all checkpoints, and one for each other callback, whichever hook is worst."""
    owner = "" if finding.cause == "checkpoint" else (finding.op or "").partition(".")[0]
    return (finding.cause, owner)


def _cost_in_collectives(finding: Finding, shares: Mapping[PhaseKind, float]) -> float:
    """Those that a callback or a logger makes."""
    if finding.cause == "callback":
        return shares.get("callback", 0)
    return shares.get("logging", 0) if finding.cause == "logging" else 0


RULE = Rule(
    code=CODE,
    causes=(*_HOOKS, "validation", "garbage-collection", "empty-cache"),
    checks=(
        Check(check_hooks, Stage.TIME, "the rule about hooks"),
        Check(check_garbage_collection, Stage.TIME, "the rule about garbage collection"),
        Check(check_empty_cache, Stage.TIME, "the rule about empty_cache"),
        Check(check_validation, Stage.TIME, "the rule about validation"),
        Check(check_async_dispatch, Stage.TIME, "the rule about async dispatch"),
        Check(check_between_epochs, Stage.TIME, "the rule about saving and logging between epochs"),
    ),
    order=110,
    is_settled=_is_settled,
    subject=_subject,
    only_for_cost=True,
    can_begin_late=True,
    limited_by_input=True,
    cost_in_collectives=_cost_in_collectives,
)
