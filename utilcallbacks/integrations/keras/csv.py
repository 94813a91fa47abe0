"""Keeps the columns of a `CSVLogger`'s file as the user expects them.

Keras does not read the header of a file that it appends to. It writes the epoch's keys in sorted
order, so the monitor's keys would move the user's values to other columns. And if the first epoch
has no validation, it adds a `val_` column for every key, the monitor's too.
"""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

from ...outputs.metrics import KEY_PREFIXES


def adopt_header(logger: Any, keys: Collection[str], adds_metrics: bool) -> bool:
    """Has the logger write its rows under the file's own header. Call before its first row.

    `keys` are the fit's own. False if the header does not name the epoch and some of them, or if
    neither the file nor the rows have a metric of the monitor's.
    """
    # Keras opens a remote file, and Keras 2 any file, with TensorFlow's GFile.
    opener: Any = open if isinstance(logger.csv_file, io.IOBase) else type(logger.csv_file)
    with opener(logger.filename, "rb") as file:
        text = file.read().decode("utf-8-sig", "replace")
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=logger.sep, skipinitialspace=True)
    header = [name.strip() for name in next(filter(any, rows), [])]
    spelling = {key.casefold(): key for key in ("epoch", *keys)}
    columns = [name if name in keys else spelling.get(name.casefold(), name) for name in header]
    if "epoch" not in columns or set(columns).isdisjoint(keys):
        return False
    if not adds_metrics and not any(name.startswith(KEY_PREFIXES) for name in columns):
        return False
    if not text.endswith(("\n", "\r")):
        logger.csv_file.write(csv.excel.lineterminator)
    logger.keys = [name for name in columns if name != "epoch"]
    logger.writer = csv.DictWriter(logger.csv_file, columns, delimiter=logger.sep)
    return True


@contextmanager
def first_rows_held(logger: Any) -> Iterator[io.StringIO]:
    """Catches the header and the first row, and writes what the buffer then has to the file."""
    file = logger.csv_file
    held = logger.csv_file = io.StringIO(newline="")
    try:
        yield held
    finally:
        logger.csv_file = file
        if made := logger.writer:
            logger.writer = csv.DictWriter(file, made.fieldnames, dialect=made.writer.dialect)
        file.write(held.getvalue())
        file.flush()


def drop_columns(logger: Any, held: io.StringIO, unwanted: Collection[str]) -> None:
    """Takes these columns out of the `held` rows, and out of the logger's later ones."""
    if logger.writer is None:
        return
    dialect = logger.writer.writer.dialect
    kept = [name not in unwanted for name in logger.writer.fieldnames]
    rows = list(csv.reader(io.StringIO(held.getvalue(), newline=""), dialect))
    held.seek(0)
    held.truncate()
    csv.writer(held, dialect).writerows(compress(row, kept) for row in rows)
    logger.writer.fieldnames = list(compress(logger.writer.fieldnames, kept))
    logger.keys = [name for name in logger.keys if name not in unwanted]
