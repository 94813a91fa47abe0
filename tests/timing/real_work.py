"""Work that takes real time."""

import time


def compute(seconds):
    """Use this much CPU time in Python, however long that takes beside other processes."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sorted((number * 7919 % 1009 for number in range(300)), key=lambda number: -number)


class Deadline:
    """Ends a fit of tiny steps after `seconds` of them, on a machine of any speed."""

    def __init__(self, seconds):
        self._seconds = seconds
        self._at = None

    def has_passed(self, step):
        """It counts from the fifth step, as the warm-up can take longer than all the rest."""
        if step == 5:
            self._at = time.monotonic() + self._seconds
        return step > 20 and time.monotonic() > self._at
