"""Keeps the columns of the file that a `CSVLogger` appends to.

Keras does not read the header. It writes the epoch's keys in sorted order, so the monitor's keys
would move the user's values to other columns.
"""

import csv
import io
from collections.abc import Collection
from typing import Any


def adopt_header(logger: Any, keys: Collection[str]) -> bool:
    """Has the logger write its rows under the file's own header. Call before its first row.

    `keys` are the fit's own. False if the header does not name the epoch and some of them.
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
    if not text.endswith(("\n", "\r")):
        logger.csv_file.write(csv.excel.lineterminator)
    logger.keys = [name for name in columns if name != "epoch"]
    logger.writer = csv.DictWriter(logger.csv_file, columns, delimiter=logger.sep)
    return True
