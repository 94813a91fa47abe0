"""Reads a record back."""

import os
from pathlib import Path

import msgspec

from ..records.events import FORMAT, FORMAT_VERSION, Start
from ..records.run import AnyEntry, Run
from ..rules.diagnose import diagnose
from ..rules.verdict import verdict
from .report import RunReport

_DECODER: msgspec.json.Decoder[AnyEntry] = msgspec.json.Decoder(AnyEntry)


class RecordError(ValueError):
    """A file is not a record that this version can read. The message names the file and why."""


def load(path: str | os.PathLike[str]) -> RunReport:
    """Diagnose a record, or the newest run in a folder of records."""
    file = Path(path)
    if file.is_dir():
        records = list(file.glob("*.jsonl"))
        if not records:
            raise RecordError(f"{file} holds no *.jsonl record.")
        file = max(records, key=lambda record: read(record).start.started_at)
    run = read(file)
    findings = diagnose(run)
    return RunReport(run, findings, verdict(run, findings), file)


def read(file: Path) -> Run:
    """Fold a record's lines. A last line that was cut short is left out."""
    run = None
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                entry = _DECODER.decode(line)
            except msgspec.DecodeError as error:
                if run and not line.endswith(b"\n"):
                    break
                raise RecordError(f"{file}, line {number}: {error}") from None
            if run:
                run.add(entry)
            elif isinstance(entry, Start) and entry.format == FORMAT:
                if entry.version > FORMAT_VERSION:
                    raise RecordError(f"{file} has a newer format. Upgrade utilcallbacks.")
                run = Run(entry)
    if run is None:
        raise RecordError(f"{file} is not a utilcallbacks record.")
    return run
