"""The GPU ran out of memory, and that ended the run.

The framework's error still reaches you. The finding adds your line, what held the memory at that
moment, and any cap on the allocator.

## Why it matters

The error says only that memory is full. The fix depends on what filled it: weights, optimizer
state, activations, a leak, fragmentation or another process.

## How to fix it

If the finding points to [`memory-growth`](memory-growth.md) or
[`memory-pressure`](memory-pressure.md), fix that. If raising a cap or stopping other processes
would make enough room, it says so. Otherwise use a smaller batch, and accumulate gradients to keep
the same effective batch size.

Before, in Lightning:

```python
trainer = Trainer()
trainer.fit(model, DataLoader(dataset, batch_size=256))
```

After:

```python
trainer = Trainer(accumulate_grad_batches=4)
trainer.fit(model, DataLoader(dataset, batch_size=64))
```

Before, in Keras:

```python
model.compile(optimizer=keras.optimizers.Adam(), loss="mse")
model.fit(x, y, batch_size=256)
```

After:

```python
model.compile(optimizer=keras.optimizers.Adam(gradient_accumulation_steps=4), loss="mse")
model.fit(x, y, batch_size=64)
```

## When it is reported

It is reported when an out-of-memory error ends the run, also if the weights alone did not fit. It
is always a warning, and is listed before all others.
"""

from collections.abc import Iterator

from ..analysis.platforms import platform_of
from ..analysis.run import Run
from ..records.events import OutOfMemory
from ..records.findings import Finding, at
from ..records.units import size
from .core.context import Context
from .core.rule import Check, Rule, Topic
from .shared.memory import cap_at, gpu_growth, out_of_memory, use_less_advice

CODE = "out-of-memory"
# With this share of the GPU, other processes are the first thing to change.
MIN_OTHERS_SHARE = 0.25


def check(context: Context) -> Iterator[Finding]:
    """Describe the failure, also for a run whose weights themselves did not fit on the GPU."""
    run = context.run
    if not (failure := out_of_memory(run)):
        return
    message = "The GPU ran out of memory"
    if failure.requested_bytes:
        message += f" when {size(failure.requested_bytes)} more was asked for"
    if cap := cap_at(failure):
        message += f", under a cap of {size(cap)}"
    message += f".{_what_held_it(run, failure)}"
    advice: str | None = _advice(run, failure)
    if reasons := context.found("memory-pressure") or gpu_growth(context):
        reason = reasons[0].finding
        message += f" See {reason.code}{f' ({reason.cause})' if reason.cause else ''}."
        advice = reason.advice
    yield Finding(code=CODE, severity="warning", message=message, advice=advice, **at(failure.site))


def _what_held_it(run: Run, failure: OutOfMemory) -> str:
    holders = _holders(run, failure).items()
    held = ", ".join(f"{what} {size(part)}" for what, part in holders if part > 0)
    # What macOS recommends is no limit: by default torch goes well beyond it.
    capacity = None if platform_of(run).shares_ram else failure.total_bytes or run.capacity
    heading = f"Of the card's {size(capacity)}" if capacity else "Held by"
    if failure.read_later and failure.allocator and run.engine.is_eager:
        heading = "Just after the failure"
    return f" {heading}: {held}." if held else ""


def _holders(run: Run, failure: OutOfMemory) -> dict[str, int]:
    """The bytes of the GPU's memory, by what held them."""
    holders = {}
    # The error's figures are of one GPU, and the model's are of all.
    is_comparable = failure.total_bytes is None or len(run.gpus) <= 1
    if run.placement and is_comparable:
        holders["weights"] = run.placement.gpu_bytes
        holders["optimizer state"] = run.placement.optimizer_gpu_bytes
    if state := failure.allocator:
        # A graph has freed its activations by the time its error arrives.
        in_use = (
            state.in_use_bytes if run.engine.is_eager else run.peak_bytes or state.peak_bytes or 0
        )
        kinds = "activations, gradients" if run.start.task == "fit" else "activations"
        rest = f"{kinds} and other tensors" if holders else "tensors"
        holders[rest] = in_use - sum(holders.values())
        holders["reserved but free"] = (state.reserved_bytes or 0) - in_use
    holders["Metal's other allocations"] = failure.driver_bytes or 0
    if is_comparable:
        holders["other processes"] = _others_bytes(run)
    return holders


def _advice(run: Run, failure: OutOfMemory) -> str:
    """Lifting a cap, or stopping others, is advised only if the request could then be met."""
    use_less = use_less_advice(run)
    otherwise = f"Or {use_less[0].lower()}{use_less[1:]}"
    state = failure.allocator
    needed = (state.in_use_bytes if state else 0) + (failure.requested_bytes or 0)
    needed += failure.driver_bytes or 0
    capacity = failure.total_bytes or run.capacity
    others = _others_bytes(run)
    room = capacity and capacity - others
    if state and failure.free_bytes is not None:
        room = (state.reserved_bytes or 0) + failure.free_bytes
    cap = cap_at(failure)
    # A Mac always has a cap, and lifting the default one can bring the system down.
    if cap and (max(needed, cap) < room if room else not platform_of(run).shares_ram):
        setting = f", which is set by {failure.cap_setting}" if failure.cap_setting else ""
        return f"Raise the cap{setting}. {otherwise}"
    if capacity and others >= MIN_OTHERS_SHARE * capacity and needed < (room or 0) + others:
        return f"Stop the other processes, or use a GPU that is free. {otherwise}"
    return use_less


def _others_bytes(run: Run) -> int:
    return sum(use.strangers_bytes for use in run.uses.values())


RULE = Rule(
    code=CODE,
    checks=(Check(check),),
    topic=Topic.MEMORY,
    order=220,  # after the findings that it points to
    ends_run=True,
)
