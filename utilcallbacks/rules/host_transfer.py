"""Data is copied between the GPU and the CPU in every step.

This code is for copies alone. If a framework op runs on the CPU in between, the finding is
[`cpu-op`](cpu-op.md).

## Why it matters

A copy to the CPU waits for all the work that is queued on the GPU. The GPU is then idle until
Python queues more.

## How to fix it

Keep the data on the GPU, and copy only the result, once an epoch.

Before:

```python
predictions = []
for x in batches:
    predictions.append(model(x).argmax(1).cpu())
predictions = torch.cat(predictions)
```

After:

```python
predictions = []
for x in batches:
    predictions.append(model(x).argmax(1))
predictions = torch.cat(predictions).cpu()
```

Before, in a Keras layer on torch that uploads a NumPy constant in every step:

```python
class Center(keras.layers.Layer):
    def call(self, x):
        return x - keras.ops.convert_to_tensor(MEAN)
```

After:

```python
class Center(keras.layers.Layer):
    def build(self, input_shape):
        constant = keras.initializers.Constant(MEAN)
        self.mean = self.add_weight(shape=MEAN.shape, initializer=constant, trainable=False)

    def call(self, x):
        return x - self.mean
```

## When it is reported

A round trip or a repeated upload in every step is a warning whatever it costs. Tiny copies, rare
ones and those inside a library are [rated by their cost](index.md#how-cpu-work-is-rated).

A download alone is only info if it was measured to cost less than 10% of the training time. In
validation it is info unless it was measured to cost more. If it feeds slow Python code, it becomes
part of that [`host-code`](host-code.md) finding.

## Causes

- `round-trip`: data goes to the CPU, and it or a result comes back, as around a call to NumPy,
  SciPy or scikit-learn, or through a Python list. Do the work with tensor ops. If results are
  written into a CPU tensor, create that tensor on the GPU.
- `download`: more than one number is copied to the CPU. Collect on the GPU, and copy once an epoch.
- `repeated-upload`: the same attribute, global or literal is copied to the GPU in every step, or
  the same bytes are in two steps in a row. The finding names it. Use `register_buffer`, or in Keras
  a weight with `trainable=False`.

## How to silence it

To keep one copy, put a comment on its line:

```python
pairs = linear_sum_assignment(cost.cpu())  # utilcallbacks: ignore[host-transfer, host-code]
```
"""

from collections.abc import Iterator

from ..analysis.op_groups import OpGroup
from ..records.findings import Finding
from ..records.thresholds import LIMITS
from ..records.units import size
from .core.context import Candidate, Context
from .core.rule import Check, Rule, Stage, Topic
from .core.settling import Progress, if_warning
from .shared.ops import (
    WRITTEN_TO_CPU_ADVICE,
    Wording,
    how_often,
    in_which_steps,
    with_copies,
    work_candidates,
)

CODE = "host-transfer"


def check(context: Context) -> Iterator[Candidate]:
    """Find the copies that traced steps made."""
    return work_candidates(context, CODE, _describe)


def _describe(group: OpGroup) -> Wording:
    work = group.works[0]
    if work.cause == "repeated-upload":
        return _describe_uploads(group)
    if work.cause == "download":  # the bytes are a step's total, so no count is given
        return Wording(
            f"{size(work.down_bytes)} is copied from the GPU to the host {in_which_steps(group)}.",
            "Count or collect with tensors on the device (in torch .detach(), not .cpu()), and "
            "copy the result once an epoch.",
        )
    often = how_often(group) + with_copies(work.down_bytes, work.up_bytes)
    if work.cause != "round-trip":
        return Wording(f"Data moves between the GPU and the host {often}.", None)
    message = f"Data goes from the GPU to the host and back {often}."
    if work.detail == "written":
        return Wording(message, WRITTEN_TO_CPU_ADVICE)
    return Wording(
        message,
        "Do the work in between with tensor ops on the GPU. If only a CPU library can do it, do it "
        "once for the whole batch, or less often.",
    )


def _describe_uploads(group: OpGroup) -> Wording:
    """Name all the constants that one line uploads, such as a mean and a deviation."""
    uploads = [work for work in group.works if work.cause == "repeated-upload"]
    names = dict.fromkeys(filter(None, (work.holder or work.detail for work in uploads)))
    what = " and ".join(names) or "The same data"
    if up_bytes := sum(work.up_bytes for work in uploads):
        what += f" ({size(up_bytes)})"
    return Wording(
        f"{what} {'are' if len(names) > 1 else 'is'} uploaded again {in_which_steps(group)}.",
        "Put it on the GPU once: as a buffer (register_buffer), or in Keras as a weight with "
        "trainable=False.",
    )


def _is_settled(finding: Finding, progress: Progress) -> bool:
    if finding.cause == "download":  # it may turn out to feed host code
        return progress.steady_s >= LIMITS.certain_after_s
    return if_warning(finding, progress)


RULE = Rule(
    code=CODE,
    causes=("round-trip", "download", "repeated-upload"),
    checks=(Check(check, Stage.OPS),),
    topic=Topic.PLACEMENT,
    order=40,
    is_settled=_is_settled,
)
