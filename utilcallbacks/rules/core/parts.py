"""How each part of a diagnosis is run, so that one that raises loses only its own findings."""

from collections.abc import Callable
from typing import Any

# Called as `attempt(part, function, *args)`, and may return None if the function raised. The part
# is hashable, and `str(part)` is its name for the user. During a fit this is `Guard.run`.
Attempt = Callable[..., Any]

# A record names the parts that failed, and the verdict looks for these, so they cannot be renamed.
ALL_RULES = "the rules"
SPEED_RULES = "the rules about ops and time"
OP_GROUPS = "the rule about ops and tensors on the CPU"
OP_COSTS = "the costs of ops on the CPU"
TIME_SHARES = "the shares of time"


def directly(part: object, function: Callable[..., Any], *args: Any) -> Any:
    """The `Attempt` that catches nothing."""
    return function(*args)
