"""A record's lines, however the file was saved, and the limits that keep reading it cheap."""

import codecs
import io
import re
from array import array
from collections.abc import Generator
from itertools import accumulate, count
from pathlib import Path

from ..records.units import GIB, MIB, size
from .errors import LongLineError, MissingRecordError, NotARecordError

MOST_FILE_BYTES = 16 * GIB  # months of training
MOST_LINE_CHARACTERS = 16 * MIB
MOST_DEPTH = 32  # our own entries nest six deep
MOST_DIGITS = 20  # before the point: any 64-bit counter fits, and products of them stay finite

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # it begins as UTF-16's mark does, so it comes first
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (b"{\0", "utf-16-le"),
    (b"\0{", "utf-16-be"),
)
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DIGITS = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * (MOST_DIGITS + 1)
_NUMBER = re.compile(rb"\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")


def lines(file: Path) -> Generator[tuple[int, str], None, None]:
    """The lines that are not blank, with their numbers. Bytes that are not UTF-8 are escaped."""
    try:
        raw = file.open("rb")
    except (FileNotFoundError, NotADirectoryError):
        raise MissingRecordError(f"{file} does not exist.") from None
    with raw:
        head = raw.peek(8)
        if head.startswith(_PACKED):
            raise NotARecordError(f"{file} is compressed. Unpack it first.")
        wide = next((name for mark, name in _MARKS if head.startswith(mark)), None)
        with io.TextIOWrapper(
            raw, wide or "utf-8", "replace" if wide else "surrogateescape"
        ) as text:
            for number in count(1):
                if not (line := text.readline(MOST_LINE_CHARACTERS + 1)):
                    return
                if not line.endswith("\n"):
                    if len(line) > MOST_LINE_CHARACTERS:
                        limit = size(MOST_LINE_CHARACTERS)
                        raise LongLineError(
                            f"{file}, line {number}: longer than the limit of {limit}."
                        )
                    # A file may end in a power cut's zeros, `copy`'s Ctrl-Z or half a character.
                    line = line.rstrip("\0\x1a\ufffd")
                if line := line.lstrip("\ufeff").strip():
                    yield number, line


def past_limit(line: str) -> str | None:
    """Which limit of nesting or magnitude a line of JSON is past, if any."""
    bare = _without_strings(line)
    if max(accumulate(_depth_changes(bare)), default=0) > MOST_DEPTH:
        return f"nested deeper than the limit of {MOST_DEPTH} levels"
    shape = bare.translate(_DIGITS).lower()
    suspect = _LONG_NUMBER in shape or b"0e0" in shape or b"0e+" in shape
    if suspect and any(float(number) >= 10**MOST_DIGITS for number in _NUMBER.findall(bare)):
        return f"a number is past the limit of {MOST_DIGITS} digits"
    return None


def is_cut_short(line: str) -> bool:
    """Whether it opens an object and stops before that closes."""
    depths = accumulate(_depth_changes(_without_strings(line)))
    return line.startswith("{") and all(depth > 0 for depth in depths)


def _without_strings(line: str) -> bytes:
    data = line.encode("utf-8", "replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    return b"".join(data.split(b'"')[::2])


def _depth_changes(bare: bytes) -> "array[int]":
    return array("b", bare.translate(_STEPS, _NOT_BRACKETS))
