"""What the commands share: their console, their tables, and the error that they stop with."""

import argparse
import os
from collections.abc import Sequence
from typing import TypeAlias

from rich.console import Console
from typing_extensions import override

from ..outputs.layout import plain

EXIT_ERROR = 2

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


class CommandError(Exception):
    """A command cannot do what was asked. The message names the cause, in one line."""

    def __init__(self, message: str, exit_code: int = EXIT_ERROR) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class _Console(Console):
    """A console that leaves a closed pipe for `main` to handle."""

    @override
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which commands use for "the check failed"


def console(stderr: bool = False) -> Console:
    """Return a console that prints text as it is.

    `[cpu-op]` is not taken for markup, and a long path stays in one piece.
    """
    return _Console(
        stderr=stderr,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
        no_color=bool(os.environ.get("NO_COLOR")),
        markup=False,
        highlight=False,
        emoji=False,
        soft_wrap=True,
    )


def print_table(
    out: Console, head: Sequence[str] | None, rows: Sequence[Sequence[str]], text_columns: int = 1
) -> None:
    """Print plain columns: the first `text_columns` aligned left, and the rest right.

    A cell is never wrapped or cut, so the table reads the same in a CI log.
    """
    table = [[plain(cell) for cell in row] for row in ([head, *rows] if head else rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for index, row in enumerate(table):
        cells = [
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        out.print("   ".join(cells).rstrip(), style="bold" if head and index == 0 else None)
