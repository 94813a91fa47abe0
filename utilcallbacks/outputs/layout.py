"""Fits the log's lines to a terminal, and keeps users' text from driving it."""

import re
import textwrap

WIDTH = 120
_INDENT = "    "
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# The spaces to break at if one is far enough along: between sentences or figures, or else clauses.
_BREAKS = (
    (re.compile(r"(?<=\.) (?=[A-Z])| (?=\| )"), WIDTH // 2),
    (re.compile(r"(?<=[,;]) "), WIDTH * 3 // 4),
)


def plain(text: str) -> str:
    """Escapes control characters and undecodable bytes, so users' names and source stay text."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def wrap(text: str) -> str:
    """Breaks each line that is too long, if possible between two sentences or figures."""
    return "\n".join(part for line in text.split("\n") for part in _wrap_line(line))


def _wrap_line(line: str) -> list[str]:
    indent = " " * (len(line) - len(line.lstrip(" "))) or _INDENT
    parts = []
    while len(line) > WIDTH:
        end = _break_in(line)
        parts.append(line[:end])
        line = indent + line[end:].lstrip(" ")
    return [*parts, line]


def _break_in(line: str) -> int:
    for pattern, earliest in _BREAKS:
        spaces = (found.start() for found in pattern.finditer(line))
        if fitting := [space for space in spaces if earliest <= space <= WIDTH]:
            return fitting[-1]
    return len(textwrap.wrap(line, WIDTH, break_on_hyphens=False)[0])
