"""Writes a run's record: one JSON object a line, flushed as it goes."""

import time
from pathlib import Path

import msgspec

from .entries import AnyEntry
from .events import Start


class RecordWriter:
    """Creates a record in `folder`, named after the run, and appends entries to it.

    It never replaces a file. Each line is one unbuffered write, so a killed run leaves whole lines.
    """

    def __init__(self, folder: Path, start: Start) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(start.started_at))
        name = f"{start.job}-rank{start.rank}" if start.job else start.run_id
        self.path = folder / f"{stamp}-{name}.jsonl"
        self._file = self.path.open("xb", buffering=0)
        self._encoder = msgspec.json.Encoder()

    def write(self, entry: AnyEntry) -> None:
        line = memoryview(self._encoder.encode(entry) + b"\n")
        while line:  # a write may take only part of it
            line = line[self._file.write(line) :]

    def close(self) -> None:
        self._file.close()
