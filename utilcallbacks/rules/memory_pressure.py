"""GPU memory is nearly full, or is short in a way that slows training.

A run has at most one such finding, with the most specific cause.

## Why it matters

One larger batch can end the run. Before that, steps slow down as the allocator frees its cache and
tries again, or as memory spills into the machine's RAM.

## How to fix it

Use mixed precision, a smaller batch with gradient accumulation, or activation checkpointing.

Before, in Lightning:

```python
trainer = Trainer(precision="32-true")
```

After, with `"16-mixed"` instead on NVIDIA GPUs older than Ampere:

```python
trainer = Trainer(precision="bf16-mixed")
```

Before, in Keras:

```python
model = build_model()
```

After:

```python
keras.mixed_precision.set_global_policy("mixed_bfloat16")
model = build_model()
```

Before, if the cause is `fragmentation`:

```sh
python train.py
```

After:

```sh
PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True python train.py
```

## When it is reported

`nearly-full` is info when ordinary steps use 90% of the memory that the run can have. It is a
warning from 95%, or if the allocator also has to retry. The temporary memory of a first step, or of
one that compiles or tunes kernels, does not count. On a Mac, the limit is the most that macOS
recommends for the GPU. The other causes are always warnings.

## Causes

- `spill`: on Windows or WSL, the run holds more memory than the GPU has, and the rest is kept in
  RAM. Use a smaller batch. To get an error instead, turn off the Sysmem Fallback Policy in the
  NVIDIA Control Panel.
- `second-framework`: another framework in the same process holds a quarter of the GPU's memory or
  more. Keep it off the GPU, or have it allocate on demand.
- `fragmentation`: PyTorch has free memory, but only in pieces that are too small. Either it retries
  allocations while a fifth of its reserved memory is free, or it fails with a tenth free on a
  request that would have fitted. With CUDA on Linux, turn on `expandable_segments`. Elsewhere, keep
  tensor shapes the same from step to step.
- `nearly-full`: the tensors themselves take almost all the memory. Use less, as shown above.
"""

from collections.abc import Iterator

from ..analysis.memory import memory_limit
from ..analysis.platforms import platform_of, system_of
from ..analysis.run import Run
from ..capabilities import engine_named
from ..records.events import OutOfMemory
from ..records.findings import Finding
from ..records.placement import Allocator
from ..records.thresholds import LIMITS
from ..records.units import size
from .core.context import Context
from .core.rule import Check, Rule, Topic, one_per_run
from .shared.memory import gpu_growth, out_of_memory, room_at, use_less_advice

CODE = "memory-pressure"
# A longer batch or a workspace takes about a twentieth of a GPU.
FULL_WARNING_SHARE = 0.95
# Retries with this share of the pool free inside segments mean fragmentation.
MIN_FRAGMENTED_SHARE = 0.20
# Any full pool has a few percent free in pieces. Getting that back would only put the failure off.
MIN_WASTED_SHARE = 0.10


def check_spill(context: Context) -> Iterator[Finding]:
    """Find memory that Windows has moved to the host."""
    run = context.run
    can_spill = any(gpu.wddm for gpu in run.gpus) or bool(run.machine and run.machine.wsl)
    advice = "Use a smaller batch."
    if platform_of(run).name == "cuda":
        advice += (
            " To get an error instead, set 'CUDA - Sysmem Fallback Policy' to 'Prefer No Sysmem "
            "Fallback' in the NVIDIA Control Panel."
        )
    else:  # only NVIDIA's driver tells its mode, and the others have no other
        can_spill |= system_of(run) == "Windows"
    taken = max(run.reserved_bytes or 0, run.peak_bytes or 0)
    if _needs_a_cause(context) and can_spill and run.capacity and taken > run.capacity:
        yield Finding(
            code=CODE,
            cause="spill",
            severity="warning",
            message=f"This run holds {size(taken)} on a card of {size(run.capacity)}. Windows "
            "keeps the rest in system memory, so steps are many times slower while the GPU reads "
            "busy.",
            advice=advice,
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
    # A GPU that shares the RAM also counts the display's memory, and every other program's.
    whole = None if any(gpu.unified_memory for gpu in run.gpus) else run.device_bytes
    process = sum(use.own_bytes or 0 for use in run.uses.values()) or whole or 0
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
    state = failure.allocator if failure else run.allocator
    setting = run.engine.fragmentation_setting
    if not (_needs_a_cause(context) and setting and state and state.reserved_bytes):
        return
    is_cause = _failed_in_pieces(run, failure, state) if failure else _retries_in_pieces(run, state)
    platform = platform_of(run)
    is_ignored = platform.name == "cuda" and not platform.expands_segments
    if (state.expandable and not is_ignored) or not is_cause:
        return
    yield Finding(
        code=CODE,
        cause="fragmentation",
        severity="warning",
        message=f"{size(state.in_use_bytes)} is in use of {size(state.reserved_bytes)} reserved, "
        "and the rest is in pieces too small for what is asked.",
        advice=_fragmentation_advice(run, setting),
    )


def _fragmentation_advice(run: Run, setting: str) -> str:
    if not platform_of(run).expands_segments:
        return (
            "Keep tensors' shapes the same from step to step, by padding or bucketing, or use a "
            "smaller batch."
        )
    if run.machine and run.machine.notebook:
        return f"Restart the session, and run %env {setting} before importing torch."
    return f"Set {setting} before the run starts."


def _failed_in_pieces(run: Run, failure: OutOfMemory, state: Allocator) -> bool:
    """Whether the request would have fitted, with room to go on, had the pool been in one piece.

    The allocator gives its whole free segments back before it fails, so all that is free is pieces.
    """
    reserved = state.reserved_bytes or 0
    if failure.read_later or not failure.requested_bytes:
        return False
    fits = state.in_use_bytes + failure.requested_bytes <= (room_at(run, failure) or reserved)
    return fits and reserved - state.in_use_bytes >= MIN_WASTED_SHARE * reserved


def _retries_in_pieces(run: Run, state: Allocator) -> bool:
    reserved = state.reserved_bytes or 0
    in_pieces = reserved - state.in_use_bytes if state.split_bytes is None else state.split_bytes
    return run.steady_retries > 1 and in_pieces >= MIN_FRAGMENTED_SHARE * reserved


def check_nearly_full(context: Context) -> Iterator[Finding]:
    """Find a steady peak close to the limit, unless growth or running out says so already."""
    run = context.run
    if not _needs_a_cause(context) or out_of_memory(run) or gpu_growth(context):
        return
    peak = run.steady_peak.measured_bytes
    shares_ram = platform_of(run).shares_ram
    limit = run.capacity if shares_ram else memory_limit(run)
    if not peak or not limit or peak < LIMITS.full_info * limit:
        return
    message = (
        f"Tensors take up to {size(peak)} of the {size(limit)} that this run can have. One larger "
        "batch may not fit."
    )
    if shares_ram:
        message = (
            f"Tensors take up to {size(peak)}, and macOS recommends at most {size(limit)} for the "
            "GPU. Beyond that the Mac may swap, which slows every step."
        )
    yield Finding(
        code=CODE,
        cause="nearly-full",
        severity="warning" if peak >= FULL_WARNING_SHARE * limit or run.steady_retries else "info",
        message=message,
        advice=use_less_advice(run),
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
