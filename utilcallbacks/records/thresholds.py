"""Every number that decides whether there is a finding, each with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    """Shares are from 0 to 1."""

    # Below a tenth of the run, a fix is within the run-to-run noise of most machines.
    warn_cost: float = 0.10
    # A CPU op on fresh data under both of these, such as a random permutation, is small change.
    small_change_cost: float = 0.01
    small_change_elements: int = 1024


LIMITS = Thresholds()
