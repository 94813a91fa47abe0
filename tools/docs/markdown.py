"""The pieces of Markdown that the generated pages share."""

from collections.abc import Iterable, Sequence


def page(source: str, blocks: Iterable[str]) -> str:
    """A whole page, which ends by telling its editor what it was generated from."""
    note = f"<!-- Generated from {source} by `python -m tools.docs`. -->"
    return "\n\n".join([*blocks, note]) + "\n"


def python(code: str) -> str:
    return f"```python\n{code}\n```"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def summary(docstring: str) -> str:
    """The first line, for a table of contents."""
    return docstring.partition("\n")[0]
