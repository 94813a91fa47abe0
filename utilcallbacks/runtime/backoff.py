"""Gaps that grow, for work that is worth doing often at first and seldom later."""

import math


class Backoff:
    """A gap that grows by `factor` each time it is used, up to `longest`.

    The unit is the caller's: seconds, steps or epochs.
    """

    def __init__(self, first: float, factor: float, longest: float = math.inf) -> None:
        self.gap = first
        self._first = first
        self._factor = factor
        self._longest = longest

    def advance(self) -> float:
        """Returns the current gap, and lengthens the next."""
        gap = self.gap
        self.gap = min(gap * self._factor, self._longest)
        return gap

    def reset(self) -> None:
        """Starts again from the first gap."""
        self.gap = self._first


def share_of(elapsed: float, share: float, shortest: float, longest: float) -> float:
    """A gap that grows with the run instead: `share` of the time `elapsed`, within the bounds."""
    return min(max(elapsed * share, shortest), longest)
