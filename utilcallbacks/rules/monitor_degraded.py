"""A part of the monitor raised an error and was turned off, while training goes on.

The finding names the part and the error.

## Why it matters

Whatever that part would have found is missing from the report, so a clean report proves less. Each
check is a part of its own, and the other findings still hold.

If the check for ops on the CPU fails, the verdict is `mixed` whenever tensors or recurring ops were
seen on the CPU, however small they are.

## How to fix it

If the part is one of your loggers, fix the error that is quoted. Otherwise the fault is most likely
in utilcallbacks, or in its support for your framework's version. Run again with a
[record](../reference/records.md), and send that with a bug report.

Before:

```python
monitor = GPUMonitor()
```

After:

```python
monitor = GPUMonitor(output_dir="runs")
```

## When it is reported

It is reported once for each part that fails. It is always info, but is printed even with
`verbose=False`.
"""

from collections.abc import Iterator

from ..records.events import Degraded
from ..records.findings import Finding
from .core.context import Context
from .core.rule import Check, Rule, Topic, by_cause_or_message
from .core.settling import at_once

CODE = "monitor-degraded"


def check(context: Context) -> Iterator[Finding]:
    """Find each part that has failed."""
    return map(degraded_finding, context.run.degraded)


def degraded_finding(failure: Degraded) -> Finding:
    """The finding for one part that has failed."""
    message = f"turned off {failure.part} after an error, and training goes on: {failure.error}"
    return Finding(code=CODE, severity="info", message=message)


RULE = Rule(
    code=CODE,
    checks=(Check(check),),
    topic=Topic.MONITOR,
    order=1000,  # last, so that it includes the rules that have just failed
    is_settled=at_once,
    subject=by_cause_or_message,
    reports_failure=True,
    fails_as_info=True,
)
