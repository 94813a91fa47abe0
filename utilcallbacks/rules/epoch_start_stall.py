"""Each epoch's first batch takes far longer than the others.

The GPU idles at the start of every epoch, which adds up when epochs are short. If your own code
takes the time, its line is named and the cause is null.

- `worker-restart`: worker processes start anew in each epoch. Set `persistent_workers=True`; in
  Keras, use threads or longer epochs.
- `shuffle-buffer`: a shuffle buffer has to fill. Shuffle before the costly stage, or cache before
  the shuffle.
- `few-batches`: an epoch has at most 20 batches. Use longer epochs, and fewer.

```python
# Before
loader = DataLoader(dataset, num_workers=8)
# After
loader = DataLoader(dataset, num_workers=8, persistent_workers=True)
```
"""

from collections.abc import Iterator

from ..analysis.idle_time import IdleTimeModel, severity
from ..analysis.ignoring import is_ignored_at
from ..analysis.input_waits import input_waits
from ..analysis.run import Run
from ..analysis.samples import hottest, idle_s, is_under
from ..records.base import Site
from ..records.findings import Finding, at
from ..records.setup import Pipeline
from ..records.thresholds import LIMITS
from ..records.units import duration, plural
from .core.context import Context
from .core.rule import Check, Rule, Stage, one_per_run
from .core.settling import when_cost_is_clear
from .shared.explanation import Explanation

CODE = "epoch-start-stall"
# Keras builds its iterator twice for each epoch, which takes up to this long on TensorFlow.
KERAS_START_S = 0.060
# Keras waits this long whenever it stops a dataset's threads, and no setting shortens it.
STOP_THREADS_S = 0.11
# With no more batches than this, starting an epoch is a fair part of it on any loader.
MAX_FEW_BATCHES = 20

_KERAS_DATASETS = {"pydataset": "PyDataset", "sequence": "Sequence"}


def check(context: Context) -> Iterator[Finding]:
    """Find a wait at each epoch's start, beyond what the framework itself takes."""
    timing = context.timing
    pipeline = context.run.pipeline("train")
    if pipeline.kind == "arrays":  # they need no starting, so the pause is the framework's own
        return
    waits = input_waits(timing)
    stall_s = waits.epoch_start_s
    min_s = LIMITS.min_cpu_wait_s if pipeline.kind == "dataloader" else KERAS_START_S
    if pipeline.kind in _KERAS_DATASETS and pipeline.workers and not pipeline.processes:
        stall_s -= STOP_THREADS_S * waits.epochs
        min_s += KERAS_START_S  # the threads start anew too
    cost = timing.share(stall_s)
    if not (level := severity(cost)) or stall_s / waits.epochs < min_s:
        return
    site = _line_to_blame(timing, pipeline, stall_s)
    if is_ignored_at(CODE, site):
        return
    cause, why, advice = _explain(context.run, timing.steps / waits.epochs, site)
    message = f"Each epoch waits {duration(stall_s / waits.epochs)} for its first batch. {why}"
    yield Finding(
        code=CODE,
        cause=cause,
        severity=level,
        message=message.strip(),
        advice=advice,
        cost=cost,
        **at(site),
    )


def _line_to_blame(timing: IdleTimeModel, pipeline: Pipeline, stall_s: float) -> Site | None:
    """The user's line that much of the stall is spent on, unless it only makes a sample."""
    own = [
        sample
        for sample in timing.samples_in("epoch-start")
        if sample.stack.activity == "code"
        and sample.stack.sites
        and (pipeline.iterable or not is_under(sample, pipeline.site))
    ]
    return hottest(own).stack.sites[0] if idle_s(own) > stall_s / 3 else None


def _explain(run: Run, steps_in_epoch: float, site: Site | None) -> Explanation:
    """Why the first batch is late. `site` is the user's line, if one is to blame."""
    pipeline = run.pipeline("train")
    if site:
        advice = "Do that work once, or ahead of the epoch."
        return Explanation(None, f"The time goes to {site.function}.", advice)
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
            "Shuffle before the costly stage, or cache() before the shuffle. A smaller buffer "
            "fills sooner, but mixes less well.",
        )
    batches = pipeline.batches or round(steps_in_epoch)
    if batches <= MAX_FEW_BATCHES:
        return Explanation(
            "few-batches",
            f"An epoch has only {batches} batches to spread that over.",
            "Make epochs longer: repeat the data within an epoch, and run fewer of them.",
        )
    advice = "Move one-off work out of the start of the dataset's iterator and its sampler."
    return Explanation(None, "", advice)


RULE = Rule(
    code=CODE,
    causes=("worker-restart", "shuffle-buffer", "few-batches"),
    checks=(Check(check, Stage.TIME),),
    order=90,
    is_settled=when_cost_is_clear,
    subject=one_per_run,
    only_for_cost=True,
    cost_in_collectives=lambda finding, shares: shares.get("epoch-start", 0),
)
