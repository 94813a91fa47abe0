"""The first batch of each epoch takes far longer to arrive than the others.

The usual reason is that the data loader starts its worker processes again for every epoch.

## Why it matters

The GPU is idle at the start of every epoch, which adds up when epochs are short.

## How to fix it

Keep the input pipeline running from one epoch to the next.

Before:

```python
loader = DataLoader(dataset, num_workers=8)
```

After:

```python
loader = DataLoader(dataset, num_workers=8, persistent_workers=True)
```

Before, in Keras with a shuffle buffer that has to be filled with decoded images:

```python
batches = paths.map(decode).shuffle(10_000).batch(64)
```

After:

```python
batches = paths.shuffle(10_000).map(decode).batch(64)
```

## When it is reported

It is a warning if it costs 10% of the training time, and info from 5%. The short pause that a
framework needs to start any epoch counts only if it takes 30% of the time, in epochs of at most 20
batches.

## Causes

- `worker-restart`: worker processes are started again for each epoch. Set
  `persistent_workers=True`. In Keras, use threads or longer epochs.
- `shuffle-buffer`: a shuffle buffer has to fill first. Shuffle before the expensive stage, or cache
  before the shuffle.
- `few-batches`: an epoch has at most 20 batches. Run fewer, longer epochs.
- `iterator-teardown`: Keras waits for the previous epoch's `tf.data` iterator to close. Use
  `repeat()` with `steps_per_epoch`, so that one iterator serves all epochs.
- `validation-start`: each validation is slow to begin. Keep its workers alive, or validate less
  often.
- No cause: if your own code takes the time, the finding names its line. Do that work once, or in
  the background.

## How to silence it

If the finding names a line of yours, put a comment there:

```python
self.pairs = mine_hard_pairs(self.items)  # utilcallbacks: ignore[epoch-start-stall]
```
"""

from collections.abc import Iterator

from ..analysis.epoch_starts import epoch_starts
from ..analysis.idle_time import IdleTimeModel, severity
from ..analysis.ignoring import is_ignored_at
from ..analysis.input_waits import InputWaits, input_waits, validation_starts
from ..analysis.samples import Sampled, hottest, idle_s, is_under
from ..records.base import Site
from ..records.findings import Finding, at
from ..records.setup import PASS_START, Pipeline
from ..records.thresholds import LIMITS
from ..records.units import duration, plural
from .core.context import Candidate, Context
from .core.rule import Check, Rule, Stage, Subject
from .core.settling import Progress, when_cost_is_clear
from .input_fixes.rollouts import rollouts
from .shared.explanation import Explanation

CODE = "epoch-start-stall"
# Keras builds its iterator twice for each epoch, which takes up to this long on TensorFlow.
KERAS_START_S = 0.060
# Keras waits this long whenever it stops a dataset's threads, and no setting shortens it.
STOP_THREADS_S = 0.11
# With no more batches than this, starting an epoch is a fair part of it on any loader.
MAX_FEW_BATCHES = 20
# What a framework takes to start any epoch is a finding only from this share of the run.
MIN_ORDINARY_SHARE = 0.30
# The advice is to validate this many times less often.
RARER_VALIDATION = 5

_KERAS_DATASETS = {"pydataset": "PyDataset", "sequence": "Sequence"}


def check(context: Context) -> Iterator[Candidate]:
    """Find a wait at each epoch's start, beyond what the framework itself takes."""
    timing = context.timing
    pipeline = context.run.pipeline("train")
    waits = input_waits(timing)
    stall_s = waits.epoch_start_s
    samples = timing.samples_in("epoch-start")
    if pipeline.holds_model:
        yield from rollouts(CODE, timing, samples, stall_s)
        return
    min_s = LIMITS.min_cpu_wait_s if pipeline.kind == "dataloader" else KERAS_START_S
    if pipeline.kind in _KERAS_DATASETS and pipeline.workers and not pipeline.processes:
        stall_s -= STOP_THREADS_S * waits.epochs
        min_s += KERAS_START_S  # the threads start anew too
    closing_s, always_closes_slowly = _closing_iterator(timing, pipeline, waits)
    if not always_closes_slowly:  # TensorFlow now and then sleeps in that
        stall_s -= closing_s
        closing_s = 0
    # Arrays need no starting, so their pause is the framework's own.
    is_ordinary = pipeline.kind == "arrays" or stall_s / waits.epochs < min_s
    is_much = timing.share(stall_s) >= MIN_ORDINARY_SHARE and _has_few_batches(timing)
    if not severity(timing.share(stall_s)) or (is_ordinary and not is_much):
        return
    own = _users_code(timing, pipeline)
    own_s = min(idle_s(own), stall_s)
    is_closing = closing_s > stall_s / 2
    known = _known_cause(timing, is_closing)
    # The user's line comes before a known cause if it takes much, and before a guess if it counts.
    is_own = own_s > stall_s / 3 or (not known and severity(timing.share(own_s)))
    site = hottest(own).stack.sites[0] if is_own else None
    if site:
        cause, why, advice = _users_work(site, is_closing)
        if own_s <= stall_s / 3:
            why = f"Of that, {duration(own_s / waits.epochs)} go to {site.function}."
    elif not known and (site := _unsampled_hook(timing, stall_s, min_s * waits.epochs)):
        cause, why = None, f"The dataset's {site.function} runs in that time."
        advice = "Do its work once, or in the background while training goes on."
    else:
        cause, why, advice = known or _general_advice(timing)
    cost = timing.share(own_s if is_own and own_s <= stall_s / 3 else stall_s)
    if not (level := severity(cost)) or is_ignored_at(CODE, site):
        return
    message = f"Each epoch waits {duration(stall_s / waits.epochs)} for its first batch. {why}"
    finding = Finding(
        code=CODE,
        cause=cause,
        severity=level,
        message=message.strip(),
        advice=advice,
        cost=cost,
        **at(site or (pipeline.site if cause == "iterator-teardown" else None)),
    )
    yield Candidate(finding, phases=timing.phases_of("epoch-start"))


def check_validation(context: Context) -> Iterator[Candidate]:
    """Find a wait at the start of each validation."""
    timing = context.timing
    steady = timing.steady
    phases = validation_starts(timing)
    start_s = timing.gain_s(phases)
    if not (level := severity(timing.share(start_s))) or not steady.validations:
        return
    pipeline = context.run.pipeline("validation")
    message = f"Each validation waits {duration(start_s / steady.validations)} to begin."
    samples = timing.samples_in("input", "validation")
    own = [sample for sample in samples if sample.stack.sites and sample.stack.owner == PASS_START]
    site = hottest(own).stack.sites[0] if idle_s(own) > start_s / 2 else None
    gain_s = start_s
    if site:
        message += f" The time goes to {site.function}."
        advice = "Do that work once, or only for the training data."
    elif pipeline.workers and pipeline.persistent is False:
        message += f" Its DataLoader starts {plural(pipeline.workers, 'worker')} anew each time."
        advice = context.run.framework.persistent_workers_advice
    elif steady.validation_s - start_s < timing.steps * (steady.step_s or 0):
        rarer = RARER_VALIDATION * max(round(steady.epoch_starts / steady.validations), 1)
        if context.run.framework.runs_user_code_between_epochs:
            message += " Its input is set up anew each time."
            advice = f"Validate only once in {rarer} epochs."
        else:
            message += " Keras sets its input up anew each time, however little data there is."
            advice = f"Pass validation_freq={rarer} to fit."
        gain_s = max(steady.validation_s, start_s) * (1 - 1 / RARER_VALIDATION)
    else:
        return  # the finding about long validations has the same fix
    if not is_ignored_at(CODE, site):
        finding = Finding(
            code=CODE,
            cause="validation-start",
            severity=level,
            message=message,
            advice=advice,
            cost=timing.share(gain_s),
            **at(site),
        )
        yield Candidate(finding, phases=phases)


def _users_code(timing: IdleTimeModel, pipeline: Pipeline) -> list[Sampled]:
    """The samples of the user's code between epochs, less one-offs and the making of a sample."""
    one_offs = epoch_starts(timing.run, timing.steady).one_offs
    once = {stack for pause in one_offs for stack in pause.stacks}
    # A loop's own line calls torch for a batch. A line under Keras's `fit` is the dataset's.
    may_call_framework = pipeline.kind in _KERAS_DATASETS
    own = [
        sample
        for sample in timing.samples_in("epoch-start")
        if (sample.stack.activity == "code" or may_call_framework)
        and sample.stack.sites
        and sample.stack not in once
        and (pipeline.iterable or not is_under(sample, pipeline.site))
    ]
    # TensorFlow starts and closes a generator on threads of its own.
    load = timing.steady.loader
    has_generator = pipeline.python_stage == "from_generator" and not pipeline.shuffle_buffer
    if load and has_generator and not own:
        stacks = (stack for stack in load.stacks if stack.phase == "epoch-start")
        own = [Sampled(stack, stack.seconds, 0) for stack in stacks]
    return own


def _unsampled_hook(timing: IdleTimeModel, stall_s: float, keras_s: float) -> Site | None:
    """The dataset's hook between epochs, unless samples or Keras's own start explain the stall."""
    sampled_s = sum(sample.stack.seconds for sample in timing.samples_in("epoch-start"))
    is_explained = max(sampled_s, keras_s) > stall_s / 2
    return None if is_explained else timing.run.pipeline("train").epoch_hook


def _closing_iterator(
    timing: IdleTimeModel, pipeline: Pipeline, waits: InputWaits
) -> tuple[float, bool]:
    """How much of the stall goes to dropping the last epoch's iterator, and whether most epochs do.

    Keras does that in `fit` itself, so those samples have no line and no library.
    """
    starts = timing.steady.epoch_starts
    samples = timing.samples_in("epoch-start") if starts and pipeline.kind != "dataloader" else []
    own = [sample for sample in samples if not (sample.stack.sites or sample.stack.library)]
    if not own:
        return 0, False
    pauses = epoch_starts(timing.run, timing.steady)
    # A one-off that no line was seen in is taken to be a sleep in closing.
    closing_s = idle_s(own) - sum(pause.seconds for pause in pauses.one_offs if not pause.stacks)
    share = min(max(closing_s, 0) / pauses.recurring_s, 1) if pauses.recurring_s else 0
    visits = sum(sample.stack.visits for sample in own)
    return share * waits.epoch_start_s, visits > max(starts / 2, 1)


def _users_work(site: Site, is_closing: bool) -> Explanation:
    when = ", as the last epoch's iterator is closed" if is_closing else ""
    advice = "Do that work once, or in the background while training goes on."
    return Explanation(None, f"The time goes to {site.function}{when}.", advice)


def _known_cause(timing: IdleTimeModel, is_closing: bool) -> Explanation | None:
    """Why the first batch is late, where the pipeline's settings or the samples tell."""
    run = timing.run
    pipeline = run.pipeline("train")
    if is_closing and pipeline.kind == "tf.data":
        how = " and pass steps_per_epoch to fit"
        if run.framework.runs_user_code_between_epochs:
            how = ", call iter() on it once, and take each epoch's batches with itertools.islice"
        return Explanation(
            "iterator-teardown",
            "The time goes to closing the last epoch's iterator.",
            f"End the dataset with repeat(){how}, so that one iterator serves every epoch.",
        )
    if pipeline.workers and pipeline.kind == "dataloader" and not pipeline.persistent:
        return Explanation(
            "worker-restart",
            f"The DataLoader starts its {plural(pipeline.workers, 'worker')} anew each time.",
            run.framework.persistent_workers_advice,
        )
    if pipeline.workers and pipeline.kind in _KERAS_DATASETS and pipeline.processes:
        return Explanation(
            "worker-restart",
            f"Keras starts the {_KERAS_DATASETS[pipeline.kind]}'s processes anew each time.",
            "Use threads (use_multiprocessing=False) if the work releases the GIL, or make "
            "epochs longer.",
        )
    if (pipeline.shuffle_buffer or 0) > 2 * (pipeline.batch_size or 1):
        return Explanation(
            "shuffle-buffer",
            f"A shuffle buffer of {pipeline.shuffle_buffer:,} samples has to fill first.",
            "Shuffle before the costly stage, or cache() before the shuffle if nothing before it "
            "is random. A smaller buffer fills sooner, but mixes less well.",
        )
    return None


def _general_advice(timing: IdleTimeModel) -> Explanation:
    """For a stall that is not in the user's code, and has no known cause."""
    if _has_few_batches(timing):
        batches = _steps_in_epoch(timing)
        return Explanation(
            "few-batches",
            f"An epoch has only {batches} batch{'' if batches == 1 else 'es'} to spread that over.",
            "Make epochs longer: repeat the data within an epoch, and run fewer of them.",
        )
    advice = "Move one-off work out of the start of the dataset's iterator and its sampler."
    return Explanation(None, "", advice)


def _has_few_batches(timing: IdleTimeModel) -> bool:
    """An iterable with no workers makes its data as it starts, so more of it would take longer."""
    pipeline = timing.run.pipeline("train")
    can_be_longer = bool(pipeline.workers) or not pipeline.iterable
    return can_be_longer and _steps_in_epoch(timing) <= MAX_FEW_BATCHES


def _steps_in_epoch(timing: IdleTimeModel) -> int:
    """The loader's length, or else the mean of the epochs so far, with the warm-up's steps."""
    run = timing.run
    epochs = len(run.epochs) or run.steady.epoch_starts + 1
    return run.pipeline("train").batches or round((run.warm_up.steps + run.steady.steps) / epochs)


def _is_settled(finding: Finding, progress: Progress) -> bool:
    """One slow start cannot show whether it recurs, nor why."""
    return progress.run.steady.epoch_starts > 1 and when_cost_is_clear(finding, progress)


def _subject(finding: Finding) -> Subject:
    """One subject for validation, and one for training, whose cause and line may shift."""
    return (finding.cause == "validation-start",)


RULE = Rule(
    code=CODE,
    causes=(
        "worker-restart",
        "shuffle-buffer",
        "few-batches",
        "iterator-teardown",
        "validation-start",
    ),
    checks=(
        Check(check, Stage.TIME),
        Check(check_validation, Stage.TIME, "the rule about starting validation"),
    ),
    order=90,
    is_settled=_is_settled,
    subject=_subject,
    only_for_cost=True,
    cost_in_collectives=lambda finding, shares: shares.get("epoch-start", 0),
)
