"""The GPU ran out of memory, and that ended the run.

The framework's error still reaches you. The finding adds what held the memory, and your line. The
fix is that of the finding it points to, or a smaller batch.

```python
# Before
trainer.fit(model, DataLoader(dataset, batch_size=256))
# After, with Trainer(accumulate_grad_batches=4)
trainer.fit(model, DataLoader(dataset, batch_size=64))
```
"""

from collections.abc import Iterator

from ..analysis.run import Run
from ..records.findings import Finding, at
from ..records.placement import Allocator
from ..records.units import size
from .core.context import Context
from .core.rule import Check, Rule, Topic
from .shared.memory import USE_LESS_ADVICE, out_of_memory

CODE = "out-of-memory"


def check(context: Context) -> Iterator[Finding]:
    """Describe the failure, also for a run whose weights themselves did not fit on the GPU."""
    run = context.run
    if not (failure := out_of_memory(run)):
        return
    message = "The GPU ran out of memory"
    if failure.requested_bytes:
        message += f" when {size(failure.requested_bytes)} more was asked for"
    message += "."
    holders = _holders(run, failure.allocator)
    if held := ", ".join(f"{what} {size(part)}" for what, part in holders.items() if part > 0):
        heading = f"Of the card's {size(run.capacity)}" if run.capacity else "Held by"
        message += f" {heading}: {held}."
    advice: str | None = USE_LESS_ADVICE
    if reasons := context.found("memory-pressure") or context.found("memory-growth"):
        reason = reasons[0].finding
        message += f" See {reason.code}{f' ({reason.cause})' if reason.cause else ''}."
        advice = reason.advice
    yield Finding(code=CODE, severity="warning", message=message, advice=advice, **at(failure.site))


def _holders(run: Run, state: Allocator | None) -> dict[str, int]:
    """The bytes of the GPU's memory, by what held them."""
    weights = run.placement.gpu_bytes if run.placement else 0
    optimizer = run.placement.optimizer_gpu_bytes if run.placement else 0
    holders = {"weights": weights, "optimizer state": optimizer}
    if state:
        # A graph has freed its activations by the time its error arrives.
        in_use = state.in_use_bytes if run.engine.is_eager else state.peak_bytes or 0
        holders["activations, gradients and other tensors"] = in_use - weights - optimizer
        holders["reserved but free"] = (state.reserved_bytes or 0) - in_use
    holders["other processes"] = sum(use.strangers_bytes for use in run.uses.values())
    return holders


RULE = Rule(
    code=CODE,
    checks=(Check(check),),
    topic=Topic.MEMORY,
    order=220,  # after the findings that it points to
    ends_run=True,
)
