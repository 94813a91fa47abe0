"""A loop calls `fit`, `predict` or `evaluate` for one batch at a time.

Reinforcement learning agents that learn after each move often do this.

## Why it matters

Each call builds its input pipeline and its callbacks again, which can take far longer than the step
itself.

## How to fix it

In Keras, use `train_on_batch`, `predict_on_batch` and `test_on_batch`.

Before:

```python
target = reward + 0.9 * model.predict(next_state)
model.fit(state, target)
```

After:

```python
target = reward + 0.9 * model.predict_on_batch(next_state)
model.train_on_batch(state, target)
```

In Lightning, call the module itself for its output. To train, call `fit` once, on an
`IterableDataset` that yields each batch when it is ready.

Before:

```python
(values,) = trainer.predict(model, DataLoader(states, batch_size=len(states)))
```

After, with the model moved to the GPU and put in eval mode before the loop:

```python
with torch.inference_mode():
    values = model(states.to(model.device))
```

## When it is reported

The monitor looks for it once one line has made five calls in a row, each of at most four batches,
with nothing to compile, and within two seconds of the last. So the folds and sweeps of real
training runs do not count. It then samples the loop's stack for five more calls and at least 0.6 s,
which also shows the calls that have no monitor.

The cost is the share of the loop's time that is spent in those calls but outside their steps,
leaving out the monitor's own time. It is a warning from 10%, and info from 5%.
"""

from collections.abc import Iterator

from ..analysis.idle_time import severity
from ..records.findings import Finding, at
from ..records.pooled import CallTime
from ..records.thresholds import LIMITS
from .core.context import Context
from .core.rule import Check, Rule, one_per_run

CODE = "call-overhead"


def check(context: Context) -> Iterator[Finding]:
    """Find the calls whose set-up is a real share of their loop. They are fixed together."""
    loop = context.run.call_loop
    if loop is None or loop.seconds < LIMITS.min_sampled_s:
        return
    calls = [call for call in loop.calls if call.set_up_s >= LIMITS.mention_cost * loop.seconds]
    calls.sort(key=lambda call: -call.set_up_s)
    cost = round(sum(call.set_up_s for call in calls) / loop.seconds, 4)
    if level := severity(cost):
        shares = ", ".join(
            f"{call.set_up_s / loop.seconds:.0%} {_described(call)}" for call in calls
        )
        yield Finding(
            code=CODE,
            severity=level,
            message="A loop makes a whole call for every batch or two, and each is set up anew. "
            f"Of the loop's time, set-up takes {shares}.",
            advice=context.run.framework.per_batch_advice([call.name for call in calls]),
            cost=cost,
            **at(calls[0].site),
        )


def _described(call: CallTime) -> str:
    return f"in {call.name}() at {call.site}" if call.site else f"in {call.name}()"


RULE = Rule(code=CODE, checks=(Check(check),), order=105, subject=one_per_run)
