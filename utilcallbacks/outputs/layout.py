"""Fits the log's lines to a terminal, and keeps users' text from driving it."""

import re
import textwrap

WIDTH = 120
_INDENT = "    "
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BETWEEN_PARTS = re.compile(r"(?<=\.) (?=[A-Z])| (?=\| )")
_MIN_FILLED = WIDTH // 2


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
        gaps = (gap.start() for gap in _BETWEEN_PARTS.finditer(line))
        end = max((gap for gap in gaps if _MIN_FILLED <= gap <= WIDTH), default=None)
        end = end or len(textwrap.wrap(line, WIDTH, break_on_hyphens=False)[0])
        parts.append(line[:end])
        line = indent + line[end:].lstrip(" ")
    return [*parts, line]
