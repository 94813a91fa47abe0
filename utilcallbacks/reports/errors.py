"""Why a record could not be read."""


class RecordError(ValueError):
    """A file is not a record that this version can read. The message names the file and why."""


class NotARecordError(RecordError):
    """The file is empty or another program's, so a search of its folder passes over it."""


class LongLineError(RecordError):
    """A line is past the limit of length."""


class MissingRecordError(RecordError, FileNotFoundError):
    """Nothing is at the path."""
