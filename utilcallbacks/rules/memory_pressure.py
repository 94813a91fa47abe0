"""The GPU's memory is close to running out, or is short in a way that slows training.

A run has at most one such finding, with the most specific cause.

- `spill`: on Windows or WSL, the run holds more than the card has. Use a smaller batch, or turn
  off the driver's fallback to system memory.
- `second-framework`: another framework in the process holds a quarter of the card. Keep it off the
  GPU, or let it allocate on demand.
- `fragmentation`: torch retries or fails while a fifth of its pool is free in small pieces. Set
  `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.
- `nearly-full`: the peak is 90% of what the run can have (info), or 95% or with allocator retries
  (a warning). Use a smaller batch, mixed precision or activation checkpointing.

```python
# Before
trainer = Trainer(precision="32-true")
# After
trainer = Trainer(precision="bf16-mixed")
```
"""

from collections.abc import Iterator

from ..capabilities import engine_named
from ..records.findings import Finding
from ..records.thresholds import LIMITS
from ..records.units import size
from .core.context import Context
from .core.rule import Check, Rule, Topic, one_per_run
from .shared.memory import USE_LESS_ADVICE, memory_limit, out_of_memory

CODE = "memory-pressure"
# A longer batch or a workspace takes about a twentieth of a GPU.
FULL_WARNING_SHARE = 0.95
# Retries with this share of the pool free inside segments mean fragmentation.
MIN_FRAGMENTED_SHARE = 0.20


def check_spill(context: Context) -> Iterator[Finding]:
    """Find memory that Windows has moved to the host."""
    run = context.run
    can_spill = any(gpu.wddm for gpu in run.gpus) or bool(run.machine and run.machine.wsl)
    taken = max(run.reserved_bytes or 0, run.peak_bytes or 0)
    if _needs_a_cause(context) and can_spill and run.capacity and taken > run.capacity:
        yield Finding(
            code=CODE,
            cause="spill",
            severity="warning",
            message=f"This run holds {size(taken)} on a card of {size(run.capacity)}. Windows "
            "keeps the rest in system memory, so steps are many times slower while the GPU reads "
            "busy.",
            advice="Use a smaller batch. To get an error instead, set 'CUDA - Sysmem Fallback "
            "Policy' to 'Prefer No Sysmem Fallback' in the NVIDIA Control Panel.",
        )


def check_second_framework(context: Context) -> Iterator[Finding]:
    """Find another engine's pool in this process."""
    run = context.run
    pool = run.allocator.reserved_bytes if run.allocator else None
    if (
        not _needs_a_cause(context)
        or not run.settings.other_pools
        or pool is None
        or not run.capacity
    ):
        return
    process = sum(use.own_bytes or 0 for use in run.uses.values()) or run.device_bytes or 0
    foreign = process - (run.reserved_bytes or pool)
    if foreign < LIMITS.foreign_pool * run.capacity:
        return
    other = run.settings.other_pools[0]
    setting = engine_named(other).on_demand_setting
    yield Finding(
        code=CODE,
        cause="second-framework",
        severity="warning",
        message=f"{other} has started in this process too, and {size(foreign)} is held outside "
        f"{run.engine.name}'s pool.",
        advice=f"Keep {other} off the GPU{f', or set {setting}' if setting else ''}.",
    )


def check_fragmentation(context: Context) -> Iterator[Finding]:
    """Find an allocator that retries or fails although it has free memory."""
    run = context.run
    failure = out_of_memory(run)
    state = (failure.allocator if failure else None) or run.allocator
    advice = run.engine.fragmentation_advice
    if not (_needs_a_cause(context) and advice and state and state.reserved_bytes):
        return
    free = state.reserved_bytes - state.in_use_bytes
    in_pieces = free if state.split_bytes is None else state.split_bytes
    is_scattered = in_pieces >= MIN_FRAGMENTED_SHARE * state.reserved_bytes
    if failure:  # the allocator has given its whole free segments back before it failed
        if not (is_scattered or free >= (failure.requested_bytes or state.reserved_bytes)):
            return
        limit = memory_limit(run)
        if limit and state.in_use_bytes + (failure.requested_bytes or 0) > limit:
            return  # it would not have fitted in one piece either
    elif not (is_scattered and run.steady_retries > 1):
        return
    yield Finding(
        code=CODE,
        cause="fragmentation",
        severity="warning",
        message=f"{size(state.in_use_bytes)} is in use of {size(state.reserved_bytes)} reserved, "
        "and the rest is in pieces too small for what is asked.",
        advice=advice,
    )


def check_nearly_full(context: Context) -> Iterator[Finding]:
    """Find a peak close to the limit, unless growth or running out says so already."""
    run = context.run
    if not _needs_a_cause(context) or out_of_memory(run) or context.found("memory-growth"):
        return
    peak = run.peak_bytes
    limit = memory_limit(run)
    if not peak or not limit or peak < LIMITS.full_info * limit:
        return
    yield Finding(
        code=CODE,
        cause="nearly-full",
        severity="warning" if peak >= FULL_WARNING_SHARE * limit or run.steady_retries else "info",
        message=f"Tensors take up to {size(peak)} of the {size(limit)} that this run can have. "
        "One larger batch may not fit.",
        advice=USE_LESS_ADVICE,
    )


def _needs_a_cause(context: Context) -> bool:
    """Whether the run is on a GPU, and no more specific cause has been found."""
    return context.run.on_gpu and not context.found(CODE)


RULE = Rule(
    code=CODE,
    causes=("spill", "second-framework", "fragmentation", "nearly-full"),
    checks=(
        Check(check_spill, part="the rule about spilled memory"),
        Check(check_second_framework, part="the rule about a second framework"),
        Check(check_fragmentation, part="the rule about fragmentation"),
        Check(check_nearly_full, part="the rule about a nearly full card"),
    ),
    topic=Topic.MEMORY,
    order=210,
    subject=one_per_run,
    splits_job_by_cause=True,
)
