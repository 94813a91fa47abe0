"""The training step is compiled again and again.

This usually happens because the shape of the input changes from batch to batch.

## Why it matters

Each compilation holds training up, often for seconds.

## How to fix it

Pad or bucket the inputs, so that they have only a few shapes.

Before:

```python
batch = tokenizer(texts, padding=True)
```

After:

```python
batch = tokenizer(texts, padding=True, pad_to_multiple_of=128)
```

Before, in Keras with `tf.data`:

```python
batches = sequences.padded_batch(32)
```

After, for sequences of at most 512 tokens:

```python
batches = sequences.padded_batch(32, padded_shapes=[512])
```

## When it is reported

Up to four compilations are normal: training and validation each need one, and another for a short
last batch. Up to twelve may be a few buckets of shapes. Those are reported only when the run ends,
and only if they come from `torch.compile` or from more than a fifth of the steps. Beyond twelve,
the finding can come during the run.

It is a warning if it costs 10% of the training time, and info from 5%.

## Causes

- `retrace`: TensorFlow has traced the step's `tf.function` again. The finding names the shape that
  changed. You can also leave that dimension as `None` in the input's signature.
- `xla`: XLA has compiled the step again, on JAX or for a batch of a new shape on TensorFlow.
- `torch-compile`: `torch.compile` has compiled again. `TORCH_LOGS=recompiles` shows why. If it is
  for shapes, you can also pass `dynamic=True`.
- `cudnn-autotune`: cuDNN tries out its kernels for every new input shape. That keeps the GPU busy,
  so the utilization looks healthy. Set `torch.backends.cudnn.benchmark = False`.
"""

import math
from collections.abc import Iterator

from ..analysis.idle_time import severity
from ..analysis.platforms import platform_of
from ..records.findings import Finding
from ..records.thresholds import LIMITS
from ..records.units import duration
from .core.context import Context
from .core.rule import Check, Rule, Stage
from .core.settling import when_cost_is_clear

CODE = "recompiling"

_BUCKET = "pad or bucket the inputs to a few fixed shapes."
# By cause: what happens, and the advice.
_WORDING = {
    "retrace": (
        "TensorFlow has traced the step again",
        f"Leave the varying dimension open (None) in the input's signature, or {_BUCKET}",
    ),
    "xla": ("XLA has compiled the step again", f"XLA compiles once for each shape: {_BUCKET}"),
    "torch-compile": (
        "torch.compile has compiled again",
        f"Run with TORCH_LOGS=recompiles to see why. For shapes, pass dynamic=True or {_BUCKET}",
    ),
    "cudnn-autotune": (
        "cuDNN has tuned its kernels for a new input shape",
        f"Set torch.backends.cudnn.benchmark = False, or {_BUCKET}",
    ),
}


def check(context: Context) -> Iterator[Finding]:
    """Find compiles past the first few, which every healthy fit has."""
    timing = context.timing
    use = timing.steady.gpu_use
    # The GPU may work through its queue while the host compiles.
    is_measured = context.run.on_gpu and use.measured_s >= LIMITS.min_measured_s
    idle_share = round(max(1 - use.busy_s / use.measured_s, 0), 4) if is_measured else 1
    for compiled in timing.recompiles:
        cost = timing.share(compiled.seconds or 0)
        if compiled.cause != "cudnn-autotune":  # its trial runs keep the GPU busy, to no use
            cost = min(cost, idle_share)
        cost_is_known = True
        if timing.inferred and not is_measured:  # so only what outlasts the queue is certain
            queued_s = compiled.count * timing.inferred.queued_s
            cost_is_known = math.isfinite(queued_s)
            cost = max(cost - timing.share(queued_s), 0) if cost_is_known else cost
        if level := severity(cost):
            what, advice = _WORDING[compiled.cause]
            if platform_of(context.run).name == "rocm":  # torch's setting has the same name there
                what = what.replace("cuDNN", "MIOpen")
            each = duration((compiled.seconds or 0) / compiled.count)
            latest = f" The latest: {compiled.detail}." if compiled.detail else ""
            yield Finding(
                code=CODE,
                cause=compiled.cause,
                severity=level,
                message=f"{what} {compiled.count} times, at {each} each.{latest}",
                advice=advice,
                cost=round(cost, 4) if cost_is_known else None,
            )


RULE = Rule(
    code=CODE,
    causes=tuple(_WORDING),
    checks=(Check(check, Stage.TIME),),
    order=100,
    is_settled=when_cost_is_clear,
    only_for_cost=True,
)
