"""Part of the model stays on the CPU while the rest trains on the GPU.

The finding names the outermost layer that has nothing on the GPU, its size, and the line that uses
it, if that is known.

## Why it matters

Every step computes that part on the CPU, and copies data to it and back. Nothing raises an error.

## How to fix it

Let the layer move to the GPU with the rest of the model, and remove the copies around it.

Before, where `.to(device)` misses the layers in a plain list:

```python
class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = [nn.Linear(256, 10) for _ in range(4)]

    def forward(self, x):
        return [head(x.cpu()).to(x.device) for head in self.heads]
```

After:

```python
class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(256, 10) for _ in range(4))

    def forward(self, x):
        return [head(x) for head in self.heads]
```

Before, in Keras:

```python
with keras.device("cpu:0"):
    embedded = keras.layers.Embedding(50_000, 256)(tokens)
```

After:

```python
embedded = keras.layers.Embedding(50_000, 256)(tokens)
```

## When it is reported

A weight, a buffer or state on the CPU is a warning whatever it costs. An `unregistered` tensor is
found only when a traced step uses it, and is
[rated like other CPU work](index.md#how-cpu-work-is-rated).

The finding covers the ops and copies that the layer causes, so those are not reported again. More
than three layers with the same cause are reported together.

## Causes

- `weight`: a parameter or variable is on the CPU. Create the layer on the GPU, and remove whatever
  moves it or its inputs to the CPU.
- `buffer`: a buffer is on the CPU. Let it move with the model.
- `optimizer-state`: the optimizer keeps state on the CPU for weights that are on the GPU. Step
  counters do not count. Create or load the optimizer after the model has moved.
- `metric-state`: a metric keeps its state on the CPU. Make it an attribute of the model, or put
  several in a `MetricCollection`, and pass it GPU tensors.
- `unregistered`: the step uses a module or tensor that `.to()` missed, because it is in a list, a
  dict, a plain attribute or a helper object. Use `nn.ModuleList`, `nn.ModuleDict`,
  `register_buffer` or `nn.Parameter`. For a module outside the model, call `.to(device)` once.
- `device-map`: `device_map="auto"` [left layers](../guide/hugging-face.md#device_map) on the CPU or
  on disk. One finding lists them with their sizes. Raise `max_memory`, or load the model in a lower
  precision.

## How to silence it

To keep one layer on the CPU, put a comment on the line that uses it:

```python
rows = self.large_table(ids.cpu()).to(ids.device)  # utilcallbacks: ignore[cpu-tensor]
```
"""

from collections.abc import Iterator, Sequence

from ..analysis.op_groups import OpGroup
from ..records.findings import Finding
from ..records.placement import Stray
from ..records.thresholds import LIMITS
from ..records.units import plural, size
from .core.context import Candidate, Context
from .core.rule import Check, Rule, Stage, Subject, Topic
from .core.settling import Progress, if_warning
from .shared.device_map import what_it_left
from .shared.ops import (
    TENSOR_NOUNS,
    Wording,
    groups_of,
    how_often,
    stray_candidate,
    with_copies,
    work_candidates,
)

CODE = "cpu-tensor"
MAX_NAMED_LAYERS = 3

_ADVICE = {
    "weight": "Create the layer on the GPU with the rest of the model, and remove what moves it or "
    "its inputs to the CPU. If it does not fit there, ignore this finding.",
    "buffer": "Let the buffer move with the model: remove what puts it on the CPU.",
    "optimizer-state": "Create or load the optimizer after the model is on the GPU, so that its "
    "state follows the weights.",
    "metric-state": "Make the metric an attribute of the model (several go in a MetricCollection "
    "or nn.ModuleDict) so that it moves with it, and pass it GPU tensors. In Keras, create it "
    "outside any CPU device scope.",
}


def check(context: Context) -> Iterator[Candidate]:
    """Find the tensors that the model lists on the CPU, and those that only a step shows."""
    for group in groups_of(context, CODE):
        if not group.strays:
            continue
        first = group.strays[0]
        if first.by_device_map:
            wording = _describe_device_map(group.strays, context.run.on_gpu)
            yield stray_candidate(group, "device-map", None, wording)
        else:
            yield stray_candidate(group, first.kind, first.layer, _describe_strays(group))
    yield from work_candidates(context, CODE, _describe_work)


def _describe_strays(group: OpGroup) -> Wording:
    strays = group.strays
    kind = strays[0].kind
    amount = size(sum(stray.bytes for stray in strays))
    tensors = plural(sum(stray.tensors for stray in strays), "tensor")
    noun = TENSOR_NOUNS[kind]
    message = f"{amount} of {noun} ({tensors}) is on the CPU while the model trains on the GPU"
    if len(strays) > 1:
        names = ", ".join(stray.layer for stray in strays[:MAX_NAMED_LAYERS])
        message += f", in {len(strays)} layers such as {names}"
    down_bytes = sum(work.down_bytes for work in group.works)
    up_bytes = sum(work.up_bytes for work in group.works)
    if copies := with_copies(down_bytes, up_bytes):
        message += f"{copies} in a step"
    return Wording(f"{message}.", _ADVICE[kind])


def _describe_device_map(strays: Sequence[Stray], on_gpu: bool) -> Wording:
    message = (
        f"{what_it_left(strays)} They are loaded in every forward pass, and cannot be trained."
    )
    advice = (
        f"Make room for {size(sum(stray.bytes for stray in strays))} more: raise or drop "
        "max_memory, or load the model smaller (dtype=torch.bfloat16, or a 4-bit "
        "quantization_config)."
    )
    if on_gpu:
        advice += ' Then pass device_map={"": 0}, which raises if the model does not fit.'
    return Wording(message, advice)


def _describe_work(group: OpGroup) -> Wording:
    work = group.works[0]
    name = work.holder or "A tensor"
    used = f"{work.op} runs there" if work.op else "it is used"
    copies = with_copies(work.down_bytes, work.up_bytes)
    message = f"{name} is on the CPU, and {used} {how_often(group)}{copies}."
    if work.cause in _ADVICE:
        return Wording(message, _ADVICE[work.cause])
    if work.detail == "outsider":
        advice = "Move it to the GPU once with .to(device), or make it an attribute of the model."
        return Wording(message, f"{advice} Then drop the copies.")
    if work.detail == "module":
        fix = "Keep the modules in an nn.ModuleList or nn.ModuleDict"
    else:
        fix = "Register it with register_buffer (nn.Parameter or nn.ParameterList if it is trained)"
    advice = f"{fix}: .to() skips lists, dicts and plain tensors. Then drop the copies."
    return Wording(message, advice)


def _is_settled(finding: Finding, progress: Progress) -> bool:
    """Wait for a traced step to give the finding its line, which may have an ignore comment."""
    if finding.file is not None or not progress.traces_ops:
        return if_warning(finding, progress)
    run = progress.run
    has_traced = bool(run.traces or run.unseen or len(run.epochs))
    return has_traced or progress.steady_s >= LIMITS.certain_after_s


def _subject(finding: Finding) -> Subject:
    """The layer and not the line, which the finding gains later, from a traced step."""
    return (finding.cause, finding.layer)


RULE = Rule(
    code=CODE,
    causes=(*_ADVICE, "unregistered", "device-map"),
    checks=(Check(check, Stage.OPS),),
    topic=Topic.PLACEMENT,
    order=20,
    is_settled=_is_settled,
    subject=_subject,
    makes_mixed=True,
)
