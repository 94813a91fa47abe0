"""Finds the `# utilcallbacks: ignore[code, ...]` comments in a source file."""

import ast
import re
import tokenize
from collections.abc import Sequence

from .interrupts import suppress

# What follows "ignore", up to the closing bracket, another comment, or a reason after a dash.
_COMMENT = re.compile(r"#\s*utilcallbacks:\s*ignore(.*?)(?:\]|#|\s[-\u2013\u2014]+\s|$)")
_AROUND_A_CODE = " \t[(){}:='\""


def find_comments(lines: Sequence[str]) -> dict[int, tuple[str, ...]]:
    """The codes that each comment names, by line number. One that names none gives "*".

    Whatever follows "ignore" is read as codes, also if its brackets are mistyped. So a slip of the
    hand never drops every finding.
    """
    if not any(map(_COMMENT.search, lines)):
        return {}
    comments = {}
    for number, text in _comment_texts(lines).items():
        if found := _COMMENT.search(text.rstrip()):
            codes = (code.strip(_AROUND_A_CODE) for code in found[1].split(","))
            comments[number] = tuple(filter(None, codes)) or ("*",)
    return comments


def _comment_texts(lines: Sequence[str]) -> dict[int, str]:
    """The comment on each line that has one, or every whole line if the source is not Python."""
    with suppress(tokenize.TokenError, SyntaxError):
        tokens = tokenize.generate_tokens(iter(lines).__next__)
        return {token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT}
    return dict(enumerate(lines, 1))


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
