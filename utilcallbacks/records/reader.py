"""Reads a record's entries a line at a time, and says what is wrong with a file that is not one."""

import io
import json
import re
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from .._version import __version__
from .encoding import excerpt
from .entries import AnyEntry
from .errors import MissingRecordError, NotARecordError, RecordError
from .events import FORMAT, FORMAT_VERSION, Start
from .units import GIB, MIB, size

MAX_FILE_BYTES = 16 * GIB  # months of training
MAX_LINE_CHARACTERS = 16 * MIB
MAX_DIGITS = 20  # before the point: any 64-bit counter fits, and products of them stay finite
MAX_RANKS = 1 << 20

_RECORD_PREFIX = f'{{"type":"start","format":"{FORMAT}"'  # as the writer begins every record
_TRAILING_DEBRIS = "\0\x1a\ufffd"  # a power cut's zeros, `copy`'s Ctrl-Z, or half a character
_NOT_TEXT = re.compile(r"[\0-\x08\udc80-\udcff\ufffd]")  # control codes and undecodable bytes

_Decoded = TypeVar("_Decoded")


class _Header(msgspec.Struct):
    """What the first line holds in every version of the format."""

    format: Any = None
    version: Any = None


class _LongLineError(RecordError):
    """A line is longer than `MAX_LINE_CHARACTERS`."""


class _LimitError(Exception):
    """A line is nested too deeply, or holds too large a number. The message says which."""


_HEADER_DECODER = msgspec.json.Decoder(_Header)
_ENTRY_DECODER: msgspec.json.Decoder[AnyEntry] = msgspec.json.Decoder(AnyEntry)


def read_start(file: Path) -> Start:
    """Return a record's first entry, without reading the rest of the file."""
    with closing(_read_lines(file)) as lines:
        return _take_start(file, lines)


def read_entries(file: Path) -> Generator[tuple[int, AnyEntry], None, None]:
    """Yield each entry of a record with its line number, beginning with the `Start`.

    A last line that was cut short is left out. Any other damage raises `RecordError`.
    """
    with closing(_read_lines(file)) as lines:
        start = _take_start(file, lines)
        yield 1, start
        for number, line in lines:
            try:
                entry = _decode_entry(file, number, line, written_by=start.package_version)
            except RecordError:
                if _is_cut_short(line) and next(lines, None) is None:
                    return
                raise
            if isinstance(entry, Start):
                raise RecordError(
                    f"{file}, line {number}: a second record starts here. "
                    "Keep each record in its own file, and give their folder."
                )
            yield number, entry


def _read_lines(file: Path) -> Generator[tuple[int, str], None, None]:
    """Yield the lines that are not blank, with their numbers."""
    with _open_text(file) as text:
        for number in count(1):
            line = text.readline(MAX_LINE_CHARACTERS + 1)
            if not line:
                return
            if not line.endswith("\n"):
                if len(line) > MAX_LINE_CHARACTERS:
                    limit = size(MAX_LINE_CHARACTERS)
                    raise _LongLineError(
                        f"{file}, line {number}: longer than the limit of {limit}."
                    )
                line = line.rstrip(_TRAILING_DEBRIS)
            if line := line.lstrip("\ufeff").strip():  # joined files each bring their own BOM
                yield number, line


def _open_text(file: Path) -> io.TextIOWrapper:
    """Open a file as text.

    Reading never raises for a bad byte, since the error could not name its line. In UTF-8 the
    byte becomes a lone surrogate, which the JSON decoder refuses when it gets to that line.
    """
    try:
        raw = file.open("rb")
    except (FileNotFoundError, NotADirectoryError):
        raise MissingRecordError(f"{file} does not exist.") from None
    encoding = json.detect_encoding(raw.peek(4))
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    return io.TextIOWrapper(raw, encoding, errors)


def _take_start(file: Path, lines: Iterator[tuple[int, str]]) -> Start:
    """Consume the first line, and check that it starts a record that this version can read."""
    try:
        number, line = next(lines)
    except StopIteration:
        raise NotARecordError(f"{file} is empty.") from None
    except _LongLineError as error:
        raise NotARecordError(f"{error} It is not a utilcallbacks record.") from None
    _check_header(file, number, line)
    if (length := file.stat().st_size) > MAX_FILE_BYTES:
        raise RecordError(f"{file} is {size(length)}; the limit is {size(MAX_FILE_BYTES)}.")
    start = _decode_entry(file, number, line, written_by=__version__)
    if not isinstance(start, Start) or start.version != FORMAT_VERSION:
        raise RecordError(f"{file}, line {number}: damaged (not the start of a record).")
    if not 0 <= start.rank < start.world_size <= MAX_RANKS:
        raise RecordError(
            f"{file}, line {number}: impossible values (rank {start.rank} of {start.world_size}; "
            f"the limit is {MAX_RANKS:,} ranks)."
        )
    return start


def _check_header(file: Path, number: int, line: str) -> None:
    """Refuse a first line that is another program's, or of a newer format.

    One that begins as a record does passes even if it is damaged, to be reported as damage.
    """
    header = _Header()
    cause = "it has no record's header"
    try:
        header = _decode(_HEADER_DECODER, line)
    except _LimitError as error:
        cause = str(error)
    except (msgspec.DecodeError, UnicodeError):
        if _NOT_TEXT.search(line):
            cause = "it is compressed, or is not UTF-8 text. If it is compressed, unpack it first"
    if header.format == FORMAT:
        if _is_newer(header.version):
            raise RecordError(
                f"{file} has a newer format, version {excerpt(header.version)}; utilcallbacks "
                f"{__version__} reads version {FORMAT_VERSION}. Upgrade utilcallbacks to read it."
            )
    elif line in ("{", "[") or line.startswith("[{"):
        raise NotARecordError(
            f"{file} is not a utilcallbacks record: it is a JSON document, "
            "and a record has one object on each line."
        )
    elif not line.startswith(_RECORD_PREFIX):
        raise NotARecordError(f"{file} is not a utilcallbacks record (line {number}: {cause}).")


def _is_newer(version: object) -> bool:
    """Whether a format's version is later than ours. It may be written another way, as "2.1"."""
    if isinstance(version, int | float):
        return version > FORMAT_VERSION
    return version not in (None, str(FORMAT_VERSION))


def _decode_entry(file: Path, number: int, line: str, written_by: str) -> AnyEntry:
    """Decode one line, or raise a `RecordError` that names it. `written_by` is a release."""
    try:
        return _decode(_ENTRY_DECODER, line)
    except _LimitError as error:
        cause = f"{error}."
    except UnicodeError:
        cause = "not UTF-8 text. It is damaged, or was saved in another encoding."
    except msgspec.DecodeError as error:
        cause = f"damaged ({'it is cut short' if _is_cut_short(line) else excerpt(error)})."
        if isinstance(error, msgspec.ValidationError) and written_by != __version__:
            cause += (
                f" Or it needs the release that wrote it, utilcallbacks {excerpt(written_by)};"
                f" this is {__version__}."
            )
    raise RecordError(f"{file}, line {number}: {cause}")


def _decode(decoder: msgspec.json.Decoder[_Decoded], line: str) -> _Decoded:
    """Decode a line of JSON. One that is past a limit raises `_LimitError`."""
    try:
        _check_numbers(line)
        return decoder.decode(line)
    except RecursionError:
        raise _LimitError("nested deeper than the JSON decoder can follow") from None


def _check_numbers(line: str) -> None:
    """Refuse a number that is too large.

    msgspec takes integers of any size and has no hook for them, so `json` lists the numbers.
    """
    numbers: list[str] = []
    with suppress(json.JSONDecodeError):  # msgspec reports these next, in clearer words
        json.loads(line, parse_int=numbers.append, parse_float=numbers.append)
    if max(map(abs, map(float, numbers)), default=0) >= 10**MAX_DIGITS:
        raise _LimitError(f"a number is past the limit of {MAX_DIGITS} digits")


def _is_cut_short(line: str) -> bool:
    """Whether a line is the beginning of a JSON object, which ends before the object does."""
    # The decoder calls a number that stops at "1." or "1e-" invalid, and not truncated.
    beginning = line.rstrip(_TRAILING_DEBRIS).rstrip(".eE+-")
    try:
        _decode(_HEADER_DECODER, beginning.encode(errors="replace").decode())
    except (msgspec.DecodeError, _LimitError) as error:
        return line.startswith("{") and "truncated" in str(error)
    return False
