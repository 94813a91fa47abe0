"""Decides after which ops of a traced step the allocator is read."""

from ....runtime.backoff import Backoff

_READINGS_AT_EACH_RATE = 8  # before they become half as frequent


class ReadingRate:
    """Picks each of the first ops, and ever fewer as the step goes on."""

    def __init__(self) -> None:
        self._ops_to_skip: float = 0
        self._gap = Backoff(first=1, factor=2)
        self._readings = 0

    def is_due(self) -> bool:
        """Count an op, and return whether to read after it."""
        if self._ops_to_skip:
            self._ops_to_skip -= 1
            return False
        self._ops_to_skip = self._gap.gap - 1
        self._readings += 1
        if self._readings % _READINGS_AT_EACH_RATE == 0:
            self._gap.advance()
        return True
