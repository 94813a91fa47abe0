"""Plain columns. They never wrap or cut a cell, so they read the same in a CI log."""

from collections.abc import Sequence

from rich.console import Console

from ..outputs.text import plain


def print_table(
    out: Console, head: Sequence[str] | None, rows: Sequence[Sequence[str]], words: int = 1
) -> None:
    """The first `words` columns align left; the rest are numbers, and align right."""
    table = [[plain(cell) for cell in row] for row in ([head, *rows] if head else rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for index, row in enumerate(table):
        cells = [
            cell.ljust(width) if column < words else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        out.print("   ".join(cells).rstrip(), style="bold" if head and not index else None)
