"""Finds the `with` statement that pinned an op to the CPU.

TensorFlow keeps only the device, so the source code is read.
"""

import ast
import functools
import linecache
import re
from collections.abc import Sequence

from ...records.base import Site
from ...runtime.sites import Sources
from ..stacks import Frame

_NAMES_A_DEVICE = re.compile(r"device|cpu|host", re.IGNORECASE)
_SETS_NO_DEVICE = re.compile(
    r"tape|name_scope|control_dependencies|init_scope|as_default", re.IGNORECASE
)


def pinning_block(frames: Sequence[Frame], sources: Sources) -> Site | None:
    """Return the innermost `with` statement in the user's `frames` that may set the device."""
    around = [
        (header, (file, first, function))
        for file, line, function in reversed(frames)
        for first, header in _around(file, line)
    ]
    named = [frame for header, frame in around if _NAMES_A_DEVICE.search(header)]
    other = [frame for header, frame in around if not _SETS_NO_DEVICE.search(header)]
    if found := named + other:
        return sources.site(*found[0])
    # With no source to read, as at a prompt, the function stands for the block.
    unread = [frame for frame in reversed(frames) if not linecache.getlines(frame[0])]
    return Site(unread[0][0], 0, unread[0][2]) if unread else None


def pinning_package(frames: Sequence[Frame], sources: Sources) -> str:
    """Name the package that put an op on the CPU, when the user's code did not."""
    for file, line, _ in reversed(frames):
        package = sources.library(file) or "tensorflow"
        if package != "tensorflow" and any(
            _NAMES_A_DEVICE.search(h) for _, h in _around(file, line)
        ):
            return package
    return "tensorflow"


def _around(file: str, line: int) -> list[tuple[int, str]]:
    """Return the first line and header of each `with` around a line, innermost first."""
    blocks = _with_blocks("".join(linecache.getlines(file)))
    return [(first, header) for first, last, header in blocks if first <= line <= last]


@functools.lru_cache(maxsize=32)
def _with_blocks(source: str) -> list[tuple[int, int, str]]:
    """Return the first line, last line and header of each `with` statement, latest first."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a cell with magics, or a file edited since
        return []
    blocks = [
        (node.lineno, node.end_lineno or node.lineno, ", ".join(map(ast.unparse, node.items)))
        for node in ast.walk(tree)
        if isinstance(node, ast.With)
    ]
    return sorted(blocks, reverse=True)
