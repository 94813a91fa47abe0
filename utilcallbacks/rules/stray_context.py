"""A PyTorch process has opened a CUDA context on a GPU that it does not train on.

A bare `"cuda"` means the first GPU until `torch.cuda.set_device` is called, and `torch.load` puts
tensors back on the GPU that they were saved from.

## Why it matters

The context takes memory from whoever does train on that GPU. In a distributed job, every rank may
leave one on the first GPU.

## How to fix it

Call `torch.cuda.set_device` before any other CUDA call, and give `torch.load` a `map_location`.

Before:

```python
state = torch.load(path)
```

After:

```python
torch.cuda.set_device(local_rank)
state = torch.load(path, map_location=f"cuda:{local_rank}")
```

## When it is reported

It is a warning if another process uses that GPU, or if this one holds a quarter of its memory.
Otherwise it is info.
"""

from collections.abc import Iterator

from ..records.findings import Finding
from .core.context import Context
from .core.rule import Check, Rule, Topic
from .core.settling import after_a_long_wait
from .shared.other_gpus import amount_held, can_judge_use, holds_pool, idle_gpus, is_stray, numbered

CODE = "stray-context"


def check(context: Context) -> Iterator[Finding]:
    """Find the GPUs that this process opened by mistake."""
    run = context.run
    gpus = [gpu for gpu in idle_gpus(run) if is_stray(run, gpu)]
    if not gpus or not can_judge_use(run):
        return
    own = run.gpus[0].device.label if run.gpus else "device"
    device = "local_rank" if run.start.world_size > 1 else repr(own)
    yield Finding(
        code=CODE,
        # On a GPU that is otherwise empty, a context takes nothing from anybody.
        severity="warning" if any(gpu.shared or holds_pool(gpu) for gpu in gpus) else "info",
        message=f"This process trains on {own}, and also has a CUDA context that holds "
        f"{amount_held(gpus)} on {numbered(gpus)}.",
        advice=f"Call torch.cuda.set_device({device}) before any other CUDA call, and give "
        'torch.load a map_location. Until then a bare "cuda" is the first card.',
    )


RULE = Rule(
    code=CODE,
    checks=(Check(check),),
    topic=Topic.MANY_GPUS,
    order=430,
    is_settled=after_a_long_wait,  # the GPU may yet get some work
)
