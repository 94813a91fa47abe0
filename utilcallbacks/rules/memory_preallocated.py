"""The GPU's memory looks full only because TensorFlow or JAX reserved it at the start.

The finding gives the amount that was reserved, and the amount that tensors really use.

## Why it matters

`nvidia-smi` shows a full GPU, which is easily mistaken for a busy one, or for a model that barely
fits. It says nothing about either. Other programs cannot use the reserved memory.

## How to fix it

Nothing needs fixing, unless you want to share the GPU. In that case, have the framework allocate
memory on demand.

Before:

```sh
python train.py
```

After:

```sh
TF_FORCE_GPU_ALLOW_GROWTH=true python train.py  # on TensorFlow
XLA_PYTHON_CLIENT_PREALLOCATE=false python train.py  # on JAX
```

## When it is reported

It is always info. The framework has to reserve at least half of the GPU's memory, and use at most
half of what it reserved.
"""

from collections.abc import Iterator

from ..records.findings import Finding
from ..records.units import size
from .core.context import Context
from .core.rule import Check, Rule, Topic
from .core.settling import at_once

CODE = "memory-preallocated"
# A pool of half the GPU, half of it empty, is what makes nvidia-smi mislead.
MIN_POOL_SHARE = 0.50
MAX_USED_SHARE = 0.50


def check(context: Context) -> Iterator[Finding]:
    """Find a large pool that was taken up front and is mostly empty."""
    run = context.run
    allocator = run.allocator
    if not (run.on_gpu and allocator):
        return
    if run.engine.allocates_on_demand and not allocator.preallocates:
        return
    # Where the pool's size is not told, the driver's figure is near it, but has CUDA's context too.
    held = sum(use.own_bytes or 0 for use in run.uses.values()) or run.device_bytes
    pool = run.reserved_bytes or (held if allocator.preallocates else None)
    peak = run.peak_bytes
    if not pool or not run.capacity or peak is None:
        return
    if pool < MIN_POOL_SHARE * run.capacity or peak > MAX_USED_SHARE * pool:
        return
    reserved = size(pool) if run.reserved_bytes else f"most of {size(pool)}"
    advice = None
    if setting := run.engine.on_demand_setting:
        advice = f"Nothing is wrong. To leave room for other programs, set {setting}."
    yield Finding(
        code=CODE,
        severity="info",
        message=f"the card looks full because {run.engine.title} reserved {reserved} up front, "
        f"with {size(peak)} in use; memory taken or capped does not show or limit how busy it is",
        advice=advice,
    )


RULE = Rule(
    code=CODE,
    checks=(Check(check),),
    topic=Topic.MEMORY,
    order=230,
    is_settled=at_once,
    fails_as_info=True,
)
