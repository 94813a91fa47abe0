"""The GPU waits for the data loader.

The monitor times the wait for each batch. To find the cause, it looks at the loader's settings, the
lines that make a batch, the CPU time that they take, and the cores that the process may use.

## Why it matters

Training runs at the speed of the input pipeline, however fast the GPU is.

## How to fix it

Follow the finding's first suggestion. It is the one that gains the most, and the reported cost is
what it would gain. If one line takes most of the loader's time and workers cannot hide it, that
line comes first.

Before:

```python
loader = DataLoader(dataset, batch_size=64)
```

After, with the number of workers that the finding gives:

```python
loader = DataLoader(dataset, batch_size=64, num_workers=6, persistent_workers=True)
```

Before, in Keras with `tf.data`:

```python
batches = dataset.map(decode).batch(64)
```

After:

```python
batches = dataset.map(decode, num_parallel_calls=tf.data.AUTOTUNE).batch(64)
batches = batches.prefetch(tf.data.AUTOTUNE)
```

With Hugging Face's Trainer, set `dataloader_num_workers` and `dataloader_persistent_workers` in
`TrainingArguments`.

## When it is reported

It is a warning if the GPU waits for input for 10% of the training time, and info from 5%. A loader
costs nothing while the GPU still has work queued. Where the GPU's wait cannot be measured, a loader
that takes half of the training time is reported as info, without a cost.

[The guide](../guide/slow-input.md) explains how much each fix gives.

## Causes

- `no-workers`: the loader has no workers, and there are cores to spare. Add workers.
- `too-few-workers`: there are fewer workers than cores, the workers wait instead of computing, or a
  `tf.data` map runs sequentially. Use more workers, or pass `num_parallel_calls`.
- `too-few-cores`: all the cores are in use. Ask for more cores, or make each sample cheaper.
- `thread-oversubscription`: the workers have more busy threads than there are cores. Set
  `OMP_NUM_THREADS=1`, and call `cv2.setNumThreads(0)` if you use OpenCV.
- `slow-storage`: the workers wait for files. Use a local disk, or pack small files into shards.
- `no-prefetch`: batches are not prepared ahead. End a `tf.data` pipeline with
  `.prefetch(tf.data.AUTOTUNE)`. If one update takes more batches than a DataLoader's workers keep
  ready, raise `prefetch_factor`.
- `python-in-pipeline`: a `tf.data` stage or a dataset's threads run Python, which holds the GIL.
  Use TensorFlow ops, or separate processes.
- `per-sample-map`: a `tf.data` map does very little work for each sample. Call `batch` before
  `map`.
- `batch-transfer`: the time goes to copying the batch to the GPU. Send less, such as images as
  `uint8`, and set `pin_memory=True` (except on MPS, which does not support it).

## How to silence it

To accept one slow loader, put a comment on the line that the finding names:

```python
image = Image.open(path).convert("RGB")  # utilcallbacks: ignore[input-bound]
```
"""

from collections.abc import Iterator

from ..analysis.idle_time import IdleTimeModel, severity
from ..analysis.ignoring import is_ignored_at
from ..analysis.input_supply import InputSupply
from ..analysis.input_waits import fetches, input_waits
from ..analysis.platforms import platform_of
from ..records.base import Mode
from ..records.findings import Finding, at
from ..records.thresholds import LIMITS
from ..records.units import duration
from .core.context import Candidate, Context
from .core.rule import Check, Rule, Stage, Subject
from .core.settling import Progress, when_cost_is_clear
from .input_fixes.choice import advise
from .input_fixes.rollouts import rollouts
from .shared.remainder import explained_share

CODE = "input-bound"
# Taking a ready batch from another process can take this long, and no loader is quicker.
HAND_OVER_S = 0.005
# A graph is launched in a few milliseconds, and each wait for the GIL takes five.
MIN_CONTENDED_STEP_S = 0.015
# A pipeline that keeps up rests when its buffer is full. One that works this much of the time is
# behind.
MIN_WORKING_SHARE = 0.50
# Where the GPU's wait is not known, a loader is named only if it takes most of the host's time.
MIN_UNWATCHED_SHARE = 0.50


def check_fetch(context: Context) -> Iterator[Candidate]:
    """Find a timed wait for batches."""
    timing = context.timing
    waits = input_waits(timing)
    mode: Mode = "validation" if waits.validation_s > waits.train_s else "train"
    wait_s = min(waits.train_s + waits.validation_s, timing.idle_s)
    if not severity(timing.share(wait_s)):
        return
    supply = InputSupply(
        timing, mode, fetches(timing, mode), max(waits.train_s, waits.validation_s)
    )
    if supply.pipeline.holds_model:
        yield from rollouts(CODE, timing, timing.samples_in("input", mode), wait_s)
        return
    if supply.pipeline.processes and supply.mostly_waits and supply.batch_wait_s < HAND_OVER_S:
        return  # the workers keep up
    who = "The GPU" if context.run.on_gpu else "The model"
    batch = "a batch" if mode == "train" else "a validation batch"
    message = f"{who} waits for input: {batch} takes {duration(supply.arrival_s)} to arrive."
    if finding := _finding(supply, message, other_mode_s=wait_s - supply.wait_s):
        phases = [*fetches(timing, "train"), *fetches(timing, "validation")]
        if waits.train_s and not waits.epoch_start_s:  # a first batch is as slow as any other
            phases += timing.phases_of("epoch-start")
        yield Candidate(finding, phases=phases)


def check_unwatched(context: Context) -> Iterator[Candidate]:
    """Mention a loader that an unwatched GPU likely waits for, though nothing says for how long."""
    timing = context.timing
    inferred = timing.inferred
    if not (timing.is_blind and inferred and inferred.order["train"].copy_finds_queue_empty):
        return
    phases = fetches(timing, "train")
    fetching_s = sum(phase.seconds for phase in phases)
    if context.found(CODE) or timing.share(fetching_s) < MIN_UNWATCHED_SHARE:
        return
    supply = InputSupply(timing, "train", phases, fetching_s)
    advice = advise(supply)
    if not (supply.pipeline.holds_model or is_ignored_at(CODE, advice.site)):
        finding = Finding(
            code=CODE,
            cause=advice.cause,
            severity="info",
            message=f"A batch takes {duration(supply.arrival_s)} to arrive, which is most of the "
            f"host's time. The GPU's wait could not be measured. {advice.why}".strip(),
            advice=advice.first,
            **at(advice.site),
        )
        yield Candidate(finding, phases=phases)


def check_transfer(context: Context) -> Iterator[Candidate]:
    """Find a slow copy of each batch to the GPU."""
    run = context.run
    timing = context.timing
    phases = timing.phases_of("transfer")
    copying_s = sum(map(timing.recurring_wait_s, phases))
    cost = timing.share(timing.gain_s(phases))
    # A quick copy that only waits for the GPU's queue is a `host-sync`.
    if not (run.on_gpu and severity(timing.share(copying_s)) and (level := severity(cost))):
        return
    pipeline = run.pipeline("train")
    can_pin = platform_of(run).pins_memory and not (pipeline.pinned or timing.inferred)
    pin = f"{run.framework.pin_memory_advice} " if can_pin else ""
    narrow = "images as uint8" if "images" in pipeline.handles else "the data in its narrowest type"
    finding = Finding(
        code=CODE,
        cause="batch-transfer",
        severity=level,
        message=f"Moving a batch to the GPU takes {duration(copying_s / timing.steps)}.",
        advice=f"{pin}Send less: keep {narrow} and convert on the GPU, and stack many small "
        "tensors into one.",
        cost=cost,
    )
    yield Candidate(finding, phases=phases)


def check_untimed(context: Context) -> Iterator[Candidate]:
    """Find idle time inside the step during which the pipeline's Python was seen at work.

    A fetch inside a graph cannot be timed. Python in the pipeline also holds up the step's own
    Python, and then the fetch itself may not wait.
    """
    timing = context.timing
    pipeline = context.run.pipeline("train")
    working = _working_share(timing)
    # The framework's Python between two steps waits for the GIL too.
    between_s = timing.gain_s(p for p in timing.phases_of("loop") if timing.in_each_step(p))
    idle_s = min(timing.avoidable_step_idle_s + between_s, working * timing.steady.seconds)
    cost = timing.share(idle_s)
    if not severity(cost) or explained_share(context) >= LIMITS.mention_cost:
        return
    supply = InputSupply(timing, "train", (), idle_s)
    is_much = cost >= LIMITS.small_steps_idle
    is_waited_for = any(wait.is_warning for wait in context.found(CODE))
    if not timing.steady.input_seen:
        where = "where batches are read too"
        # Keras's own few milliseconds in each step look the same, unless they are much of the step.
        min_s = 1.5 * LIMITS.min_wait_s if is_much else LIMITS.min_cpu_wait_s
    elif (is_much or is_waited_for) and pipeline.python_stage and not supply.mostly_waits:
        where = "while the pipeline is at work"
        min_s = MIN_CONTENDED_STEP_S
    else:
        return
    batch_s = (timing.usual_step_idle_s + between_s) / max(timing.steps, 1)
    message = (
        f"The GPU is idle for {duration(batch_s)} a batch inside the step, {where}, so the wait is "
        "inferred and not timed."
    )
    if batch_s >= min_s and (finding := _finding(supply, message)):
        yield Candidate(finding, inferred=True, explains_step=True)


def _working_share(timing: IdleTimeModel) -> float:
    """The share of the time in which the pipeline was making batches; 0 unless it is behind."""
    # A pipeline that works ahead, and is waited for all the same, never rests.
    if timing.share(timing.gain_s(fetches(timing, "train"))) >= LIMITS.mention_cost:
        return 1
    load = timing.steady.loader
    # An eager step has much Python of its own, so there the fetch has to show a wait.
    if timing.run.engine.is_eager or not load or load.threads_s < LIMITS.min_sampled_s:
        return 0
    share = load.python_s / load.threads_s
    return share if share >= MIN_WORKING_SHARE else 0


def _finding(supply: InputSupply, message: str, other_mode_s: float = 0) -> Finding | None:
    """The severity is the whole wait's, and the cost is the first fix's.

    The same fix is taken to do as much for the other mode's loader, which waits `other_mode_s`.
    """
    share = supply.timing.share
    advice = advise(supply)
    wait_s = supply.wait_s + other_mode_s
    if not (level := severity(share(wait_s))) or is_ignored_at(CODE, advice.site):
        return None
    return Finding(
        code=CODE,
        cause=advice.cause,
        severity=level,
        message=f"{message} {advice.why}".strip(),
        advice=advice.text,
        cost=None if advice.gain_s is None else share(wait_s * advice.gain_s / supply.wait_s),
        **at(advice.site),
    )


def _is_settled(finding: Finding, progress: Progress) -> bool:
    if finding.cost is None:  # it rests on threads that were seen at work
        return finding.severity == "warning" and progress.steady_s >= LIMITS.certain_after_s
    return when_cost_is_clear(finding, progress)


def _subject(finding: Finding) -> Subject:
    """One subject for the transfer, and one for the pipeline, whose cause and line may shift."""
    return (finding.cause == "batch-transfer",)


RULE = Rule(
    code=CODE,
    causes=(
        "no-workers",
        "too-few-workers",
        "too-few-cores",
        "thread-oversubscription",
        "slow-storage",
        "no-prefetch",
        "python-in-pipeline",
        "per-sample-map",
        "batch-transfer",
    ),
    checks=(
        Check(check_fetch, Stage.TIME),
        Check(check_unwatched, Stage.TIME, "the rule about input to an unwatched GPU"),
        Check(check_transfer, Stage.TIME, "the rule about a batch's transfer"),
        Check(check_untimed, Stage.REMAINDER, "the rule about untimed input"),
    ),
    order=80,
    is_settled=_is_settled,
    subject=_subject,
    only_for_cost=True,
    can_begin_late=True,
)
