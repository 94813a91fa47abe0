"""How each rule is run, so that one that raises costs only its own findings."""

from collections.abc import Callable
from typing import Any

# Runs one part, named for the user, and may give None if it failed.
Attempt = Callable[..., Any]

# The verdict asks whether these have failed, since its `mixed` rests on them.
ALL_RULES = "the rules"
SPEED_RULES = "the rules about ops and time"
OP_RULE = "the rule about ops and tensors on the CPU"
OP_COSTS = "the costs of ops on the CPU"
TIME_SHARES = "the shares of time"


def directly(part: str, function: Callable[..., Any], *args: Any) -> Any:
    """The `Attempt` that catches nothing."""
    return function(*args)
