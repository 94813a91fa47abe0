"""A part of the monitor raised and was turned off, and training goes on (info).

The line names the part and the error, and is printed even with `verbose=False`. What that part
would have found is missing from the report. Each rule is a part of its own, so the other findings
stand. If the rule about ops fails, the verdict is `mixed` whenever tensors or recurring ops were
seen on the CPU, however small.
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
