"""Finds the newest run among a folder's records, by what they hold and not by their names."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..records.errors import MissingRecordError, NotARecordError, RecordError
from ..records.events import Start
from ..records.reader import read_start

_MAX_DEPTH = 3  # of subfolders; enough for logs/version_3/node1/


def newest_job(path: Path) -> list[Path]:
    """Return the records of a folder's newest run, one for each rank, in order of rank.

    A file stands for itself. Subfolders are searched a level at a time, and only while no record
    has been found.
    """
    if not path.is_dir():
        if not path.exists():
            raise MissingRecordError(f"{path} does not exist.")
        return [path]
    foreign: list[RecordError] = []
    for files in _candidates_by_depth(path):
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
        records = _newest_records(starts) if starts else []
        # One that cannot be read may be the newest, and an older run must not pass for it.
        latest = max([*records, *unreadable], key=lambda file: file.stat().st_mtime, default=None)
        if latest in unreadable:
            raise unreadable[latest]
        if records:
            return records
    hint = str(foreign[0]) if foreign else "Give the monitor an output_dir to get one."
    raise RecordError(f"{path} holds no utilcallbacks record (*.jsonl). {hint}")


def _newest_records(starts: dict[Path, Start]) -> list[Path]:
    """Return the records of the fit that started last or, with no fit, of any other run.

    Of two copies, the longer is taken.
    """
    fits = [file for file, start in starts.items() if start.task == "fit"]
    oldest_first = sorted(
        fits or starts, key=lambda file: (starts[file].started_at, file.stat().st_size, file.name)
    )
    newest = oldest_first[-1]
    job = starts[newest].job
    if job is None:
        return [newest]
    by_rank = {starts[file].rank: file for file in oldest_first if starts[file].job == job}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _candidates_by_depth(top: Path) -> Iterator[list[Path]]:
    """Yield the files that may be records: those in `top`, then in its subfolders, and so on."""
    folders = [top]
    for _ in range(_MAX_DEPTH + 1):
        files = []
        subfolders = []
        for folder in folders:
            if folder is not top and not os.access(folder, os.R_OK | os.X_OK):
                continue
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                        subfolders.append(Path(entry))
                    elif ".jsonl" in entry.name.lower() and os.path.isfile(entry):
                        files.append(Path(entry))  # mail and browsers add ".txt" or " (1)"
        yield sorted(files)
        folders = subfolders
