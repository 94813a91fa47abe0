"""Reads one record, a line at a time, and says what is wrong with a file that is not one."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import msgspec

from .._version import __version__
from ..analysis.run import Run
from ..outputs.text import plain
from ..records.entries import AnyEntry
from ..records.events import FORMAT, FORMAT_VERSION, Start
from ..records.units import size
from ..rules.attempt import Attempt
from .errors import LongLineError, NotARecordError, RecordError
from .lines import MOST_FILE_BYTES, is_cut_short, lines, past_limit

__all__ = ["RecordError", "attempt_for", "entries", "read", "read_start"]

MOST_RANKS = 1 << 20
_MAX_QUOTED = 160  # characters of the file's own text in a message

_DECODER: msgspec.json.Decoder[AnyEntry] = msgspec.json.Decoder(AnyEntry)
# What well-typed values that no run could produce raise, in the code that folds or judges them.
_NONSENSE = (ArithmeticError, LookupError, TypeError, ValueError)


class _Header(msgspec.Struct):
    """What the first line holds in every version of the format."""

    format: Any = None
    version: Any = None


def read_start(file: Path) -> Start:
    """A record's first entry. The rest of the file is not read."""
    with closing(lines(file)) as numbered:
        return _start(file, numbered)


def read(file: Path) -> Run:
    """Fold a record's entries."""
    with closing(entries(file)) as numbered:
        run = Run(cast(Start, next(numbered)[1]))
        for number, entry in numbered:
            try:
                run.add(entry)
            except _NONSENSE as error:
                why = _quoted(error)
                raise RecordError(f"{file}, line {number}: impossible values ({why}).") from error
    return run


def entries(file: Path) -> Generator[tuple[int, AnyEntry], None, None]:
    """The start and then each entry, by line number. A last line that was cut short is left out."""
    with closing(lines(file)) as numbered:
        start = _start(file, numbered)
        yield 1, start
        for number, line in numbered:
            try:
                entry = _decode(file, number, line, start.package_version)
            except RecordError:
                if is_cut_short(line) and not past_limit(line) and not next(numbered, None):
                    return
                raise
            if isinstance(entry, Start):
                raise RecordError(
                    f"{file}, line {number}: a second record starts here. "
                    "Keep each record in its own file, and give their folder."
                )
            yield number, entry


def attempt_for(file: Path, run: Run) -> Attempt:
    """Runs a rule on the record of `file`, and raises `RecordError` if its values break the rule.

    A rule that failed during the fit too is left out, as it was then: the record says so itself.
    """

    def attempt(part: str, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except RecordError:
            raise
        except Exception as error:
            if any(failure.part == part for failure in run.degraded):
                return None
            if not isinstance(error, _NONSENSE):
                raise
            raise RecordError(
                f"{file} holds values that {part} cannot use ({_quoted(error)}). "
                "If it was not edited, please report this."
            ) from error

    return attempt


def _start(file: Path, numbered: Iterator[tuple[int, str]]) -> Start:
    try:
        number, line = next(numbered, (0, ""))
    except LongLineError as error:
        raise NotARecordError(f"{error} It is not a utilcallbacks record.") from None
    if not line:
        raise NotARecordError(f"{file} is empty.")
    header = _header(line)
    if header.format != FORMAT:
        if line in ("{", "[") or line.startswith("[{"):
            raise NotARecordError(
                f"{file} is not a utilcallbacks record: it is a JSON document, "
                "and a record has one object on each line."
            )
        if not line.startswith('{"type":"start","format":"utilcallbacks"'):
            why = past_limit(line) or "it has no record's header"
            raise NotARecordError(f"{file} is not a utilcallbacks record (line {number}: {why}).")
    elif _is_later(header.version):
        raise RecordError(
            f"{file} has a newer format, version {_quoted(header.version)}; utilcallbacks "
            f"{__version__} reads version {FORMAT_VERSION}. Run: pip install -U utilcallbacks"
        )
    if (length := file.stat().st_size) > MOST_FILE_BYTES:
        raise RecordError(f"{file} is {size(length)}; the limit is {size(MOST_FILE_BYTES)}.")
    start = _decode(file, number, line, __version__)
    if not isinstance(start, Start) or start.version != FORMAT_VERSION:
        raise RecordError(f"{file}, line {number}: damaged (not the start of a record).")
    if not 0 <= start.rank < start.world_size <= MOST_RANKS:
        raise RecordError(
            f"{file}, line {number}: impossible values (rank {start.rank} of {start.world_size}; "
            f"the limit is {MOST_RANKS:,} ranks)."
        )
    return start


def _header(line: str) -> _Header:
    try:
        return _Header() if past_limit(line) else msgspec.json.decode(line, type=_Header)
    except (msgspec.DecodeError, UnicodeError):
        return _Header()


def _is_later(version: object) -> bool:
    """A later format may count its versions in another way, such as "2.1"."""
    if isinstance(version, int | float):
        return version > FORMAT_VERSION
    return version not in (None, str(FORMAT_VERSION))


def _decode(file: Path, number: int, line: str, written_by: str) -> AnyEntry:
    if why := past_limit(line):
        raise RecordError(f"{file}, line {number}: {why}.")
    try:
        return _DECODER.decode(line)
    except UnicodeError:
        why = "not UTF-8 text. It is damaged, or was saved in another encoding."
    except msgspec.DecodeError as error:
        why = f"damaged ({'it is cut short' if is_cut_short(line) else _quoted(error)})."
        if isinstance(error, msgspec.ValidationError) and written_by != __version__:
            why += (
                f" Or it needs the release that wrote it, utilcallbacks {_quoted(written_by)};"
                f" this is {__version__}."
            )
    raise RecordError(f"{file}, line {number}: {why}")


def _quoted(value: object) -> str:
    text = str(value)
    return plain(text if len(text) <= _MAX_QUOTED else f"{text[:_MAX_QUOTED]}...")
