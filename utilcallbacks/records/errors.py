"""The errors that reading a record raises."""


class RecordError(ValueError):
    """A `ValueError` that `load` raises for a path with no record that it can read.

    The file may be empty, compressed, from another program, damaged before its last line, too
    large, or in a newer format. The message is one line that names the file, the line if there is
    one, and the cause. If the path does not exist, the error is also a `FileNotFoundError`.

    A last line that was cut short is not an error, so the record of a killed run loads.

    Example:
        ```python
        try:
            report = utilcallbacks.load("runs/")
        except utilcallbacks.RecordError as error:
            print(error)  # runs/a.jsonl, line 4: damaged (it is cut short).
        ```
    """


class NotARecordError(RecordError):
    """The file is empty or another program's, so a search of its folder passes over it."""


class MissingRecordError(RecordError, FileNotFoundError):
    """Nothing is at the path."""
