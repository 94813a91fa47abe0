"""The run holds memory on a GPU that does no work.

TensorFlow and JAX, for example, take memory on every GPU that they can see, and train on only one
unless they are told otherwise.

## Why it matters

The GPU looks taken to everyone else, and adds no speed to this run.

## How to fix it

Train on all the GPUs, or hide the others with `CUDA_VISIBLE_DEVICES`.

Before, in Keras on TensorFlow:

```python
model = build_model()
model.compile(optimizer="adam", loss="mse")
```

After:

```python
with tf.distribute.MirroredStrategy().scope():
    model = build_model()
    model.compile(optimizer="adam", loss="mse")
```

Before, if one GPU is enough:

```sh
python train.py
```

After:

```sh
CUDA_VISIBLE_DEVICES=0 python train.py
```

## When it is reported

It is a warning if the process holds a quarter of an idle GPU's memory, or an amount that the driver
does not tell. It is also a warning if a GPU has weights on it and is under 1% busy, while another
is at least 25% busy.

It is info if the process holds less, or if `CUDA_VISIBLE_DEVICES` gives a single process a GPU that
nothing uses. A CUDA context that PyTorch opened by mistake is [`stray-context`](stray-context.md).
"""

from collections.abc import Iterator

from ..analysis.run import Run
from ..records.findings import Finding
from ..records.thresholds import LIMITS
from .core.context import Context
from .core.rule import Check, Rule, Topic
from .core.settling import after_a_long_wait
from .shared.other_gpus import amount_held, can_judge_use, holds_pool, idle_gpus, is_stray, numbered

CODE = "gpus-unused"
# A GPU that holds weights is unused below the first, if another is above the second.
MAX_UNUSED_UTIL = 0.01
MIN_USED_UTIL = 0.25


def check(context: Context) -> Iterator[Finding]:
    """Find the most serious of the three ways to leave a GPU unused."""
    run = context.run
    if can_judge_use(run) and (finding := _held(run) or _given_weights(run) or _left_free(run)):
        yield finding


def _held(run: Run) -> Finding | None:
    """GPUs on which this process holds memory, and no weights."""
    gpus = [gpu for gpu in idle_gpus(run) if not is_stray(run, gpu)]
    if not gpus:
        return None
    who = run.engine.title if run.engine.opens_every_gpu else "This process"
    may_hold_much = any(holds_pool(gpu) or gpu.own_bytes is None for gpu in gpus)
    return Finding(
        code=CODE,
        severity="warning" if may_hold_much else "info",
        message=f"{who} holds {amount_held(gpus)} on {numbered(gpus)}, and runs nothing there. "
        "Memory is not utilization: taking it does not put a card to work, and a cap on it does "
        "not limit how busy the card that trains is.",
        advice=f"{_use_all_advice(run)} To leave them to others, hide them with "
        "CUDA_VISIBLE_DEVICES.",
    )


def _given_weights(run: Run) -> Finding | None:
    """GPUs that hold weights, and get next to no work."""
    measured = [use for use in run.uses.values() if use.measured_s >= LIMITS.min_steady_s]
    util = {use.label: use.busy_s / use.measured_s for use in measured}
    idle = [label for label, share in util.items() if share < MAX_UNUSED_UTIL]
    if not idle or max(util.values()) < MIN_USED_UTIL:
        return None
    busiest = max(util, key=lambda label: util[label])
    return Finding(
        code=CODE,
        severity="warning",
        message=f"There are weights on {', '.join(idle)}, but next to no work, while {busiest} is "
        f"{util[busiest]:.0%} busy.",
        advice="Check that each batch is split over the cards, and has at least a sample for each. "
        "If the model is split by layer, move more of it there.",
    )


def _left_free(run: Run) -> Finding | None:
    """GPUs that a lone process was given, and never opened."""
    gpus = [gpu for gpu in run.other_gpus if gpu.free]
    if not gpus or run.start.world_size > 1:
        return None
    return Finding(
        code=CODE,
        severity="info",
        message=f"CUDA_VISIBLE_DEVICES also names {numbered(gpus)}, which nothing uses",
        advice=_use_all_advice(run),
    )


def _use_all_advice(run: Run) -> str:
    return f"To train on them all, {run.framework.multi_gpu_advice or run.engine.multi_gpu_advice}."


RULE = Rule(
    code=CODE,
    checks=(Check(check),),
    topic=Topic.MANY_GPUS,
    order=420,
    is_settled=after_a_long_wait,  # the GPU may yet get some work
)
