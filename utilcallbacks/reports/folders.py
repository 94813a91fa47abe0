"""Finds the newest run among a folder's records, by what they hold and not by their names."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..records.events import Start
from .errors import MissingRecordError, NotARecordError, RecordError
from .reading import read_start

MOST_LEVELS = 3  # of subfolders; enough for logs/version_3/node1/


def newest_job(path: Path) -> list[Path]:
    """For a file, that file. For a folder, the records of its newest run, one a rank, in order.

    Subfolders are searched, a level at a time, only while no record has been found.
    """
    if not path.is_dir():
        if not path.exists():
            raise MissingRecordError(f"{path} does not exist.")
        return [path]
    foreign: list[RecordError] = []
    for files in _levels(path):
        starts: dict[Path, Start] = {}
        unreadable: dict[Path, Exception] = {}
        for file in files:
            try:
                starts[file] = read_start(file)
            except NotARecordError as error:
                foreign.append(error)
            except MissingRecordError:
                continue  # removed since the folder was listed
            except (RecordError, OSError) as error:
                unreadable[file] = error
        records = _newest(starts) if starts else []
        # One that cannot be read may be the newest, and an older run must not pass for it.
        latest = max(records + list(unreadable), key=lambda f: f.stat().st_mtime, default=None)
        if latest in unreadable:
            raise unreadable[latest]
        if records:
            return records
    why = str(foreign[0]) if foreign else "Give the monitor an output_dir to get one."
    raise RecordError(f"{path} holds no utilcallbacks record (*.jsonl). {why}")


def _newest(starts: dict[Path, Start]) -> list[Path]:
    """Of two copies of a record, the longer is the later."""
    in_order = sorted(starts, key=lambda f: (starts[f].started_at, f.stat().st_size, f.name))
    job = starts[in_order[-1]].job
    if job is None:
        return in_order[-1:]
    by_rank = {starts[file].rank: file for file in in_order if starts[file].job == job}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _levels(top: Path) -> Iterator[list[Path]]:
    """The files that may be records: those in `top`, then those in its subfolders, and so on."""
    folders = [top]
    for _ in range(MOST_LEVELS + 1):
        files = []
        below = []
        for folder in folders:
            if folder is not top and not os.access(folder, os.R_OK | os.X_OK):
                continue
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                        below.append(Path(entry))
                    elif ".jsonl" in entry.name.lower() and os.path.isfile(entry):
                        files.append(Path(entry))  # mail and browsers add ".txt" or " (1)"
        yield sorted(files)
        folders = below
