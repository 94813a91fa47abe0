"""Finds the `# utilcallbacks: ignore[code, ...]` comments in a source file."""

import ast
import re
from collections.abc import Sequence

_COMMENT = re.compile(r"#\s*utilcallbacks:\s*ignore(?:\[([^\]]*)\])?")


def find_comments(lines: Sequence[str]) -> dict[int, tuple[str, ...]]:
    """The codes that each comment names, by line number. One that names none gives "*"."""
    return {
        number: tuple(code.strip() for code in (found[1] or "*").split(","))
        for number, found in enumerate(map(_COMMENT.search, lines), 1)
        if found
    }


def ignored_by_line(
    lines: Sequence[str], comments: dict[int, tuple[str, ...]]
) -> dict[int, tuple[str, ...]]:
    """The codes that are ignored at each line. A comment holds for its whole statement."""
    if not comments:
        return {}
    by_line = dict(comments)
    for statement in _simple_statements("".join(lines)):
        if codes := tuple(code for number in statement for code in comments.get(number, ())):
            by_line.update(dict.fromkeys(statement, codes))
    return by_line


def _simple_statements(source: str) -> list[range]:
    """The line numbers of each statement that has no body."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a cell with magics, or a file edited since
        return []
    return [
        range(node.lineno, (node.end_lineno or node.lineno) + 1)
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and not hasattr(node, "body") and not hasattr(node, "cases")
    ]
