"""The errors that reading a record raises."""


class RecordError(ValueError):
    """A path does not hold a record that this version can read.

    `utilcallbacks.load` raises it. Its message is one line that names the file, the line if there
    is one, and the cause:

        try:
            report = utilcallbacks.load("runs/")
        except utilcallbacks.RecordError as error:
            print(error)  # runs/a.jsonl, line 4: damaged (it is cut short).

    The file may be empty, compressed, another program's, damaged before its last line, past a
    limit of size, or of a newer format. For a path that does not exist, the error is also a
    `FileNotFoundError`. A last line that was cut short is no error: a killed run's record loads.
    """


class NotARecordError(RecordError):
    """The file is empty or another program's, so a search of its folder passes over it."""


class MissingRecordError(RecordError, FileNotFoundError):
    """Nothing is at the path."""
