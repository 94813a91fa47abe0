"""Learns how many batches a loop fetches before it works on any."""


class ReadAhead:
    """Tells the fetches that begin a step from those that only gather batches for one.

    A loop gathers if it takes all the micro-batches of an update first, or if its loader is read
    ahead. A batch is *idle* if the loop does no work between its fetch and the next. The loop is
    expected to repeat itself, so a loop whose work cannot be seen has no idle batches to expect.
    """

    def __init__(self) -> None:
        self.has_worked = False
        self.per_step = 1  # batches, as two steps in a row have had
        self.idle = 0  # batches since the last work
        self._expected = 0  # as many as came before that work
        self._at_start = 0  # as many as came before the first work of a pass
        self._is_at_start = True

    @property
    def expects_work(self) -> bool:
        """Whether the loop is expected to work on the batch that it has just fetched."""
        return self.idle >= self._expected

    @property
    def holds_batches(self) -> bool:
        """Whether the loop still has batches to work on, now that its loader has run out."""
        return self._at_start > self._expected or 0 < self.idle <= self._expected

    def pass_begin(self) -> None:
        self.idle = 0
        self._expected = self._at_start
        self._is_at_start = True

    def note_work(self) -> None:
        if self._is_at_start:
            self._at_start = self.idle
        elif self.idle == self._expected:
            self.per_step = self.idle + 1
        self._expected = self.idle
        self.idle = 0
        self._is_at_start = False
        self.has_worked = True
