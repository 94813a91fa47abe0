"""Appends a fit's evidence to its run, and to its record if it has one."""

import threading
from pathlib import Path

from ..analysis.run import Run
from ..records.encoding import encodable
from ..records.entries import AnyEntry
from ..records.events import Degraded, Start
from ..records.writer import RecordWriter
from ..runtime.guard import Guard, Part


class Recorder:
    """Keeps the fit's `Run`, and writes each entry to the record as it comes.

    Whoever holds `lock` owns the run. It is the one piece of state that passes between threads,
    since a stall has to be recorded and logged while the training thread is stuck.
    """

    def __init__(self, start: Start, guard: Guard) -> None:
        self.run = Run(encodable(start))
        self.lock = threading.RLock()
        self._guard = guard
        self._writer: RecordWriter | None = None

    @property
    def path(self) -> Path | None:
        return self._writer.path if self._writer else None

    def open(self, folder: Path) -> None:
        """Starts a record in `folder`."""
        with self.lock:
            if writer := self._guard.run(Part.RECORD, RecordWriter, folder, self.run.start):
                self._writer = self._guard.protect(Part.RECORD, writer)
                self._write(self.run.start)
                for failure in self.run.degraded:
                    self._write(failure)

    def add(self, entry: AnyEntry) -> None:
        """Adds an entry, unless the fit has ended."""
        entry = self._guard.run(Part.RECORD, encodable, entry) or entry
        with self.lock:
            if self.run.end is None:
                self.run.add(entry)
                self._write(entry)

    def add_failure(self, failure: Degraded) -> None:
        """Adds a failure of the monitor's. One after the fit's end is in the report alone."""
        failure = encodable(failure)
        with self.lock:
            if self.run.end is None:
                self._write(failure)
            self.run.add(failure)

    def close(self) -> None:
        """Closes the file. It takes no lock, so a forked child can call it."""
        if self._writer:
            self._writer.close()

    def _write(self, entry: AnyEntry) -> None:
        if self._writer:
            self._writer.write(entry)
