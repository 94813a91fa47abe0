"""Writes the rules' docstrings into docs/findings.md: `python -m tools.findings_page`.

Only the text between a pair of `<!-- generated: NAME -->` and `<!-- end -->` lines is replaced.
NAME is `index` for the table of codes, or the title of a topic for the sections of its rules.
"""

import inspect
import re
from pathlib import Path

from utilcallbacks.rules.core.registry import module_of, rules
from utilcallbacks.rules.core.rule import Topic

PAGE = Path(__file__).parent.parent / "docs" / "findings.md"
_GENERATED = re.compile(r"<!-- generated: (.+?) -->\n.*?<!-- end -->", re.DOTALL)


def updated(page: str) -> str:
    """The page, with its generated parts written anew."""
    return _GENERATED.sub(lambda found: _part(found[1]), page)


def _part(name: str) -> str:
    text = _index() if name == "index" else "\n\n".join(map(_section, _codes_of(Topic(name))))
    return f"<!-- generated: {name} -->\n\n{text}\n\n<!-- end -->"


def _index() -> str:
    rows = ["| Subject | Codes |", "|---|---|"]
    for topic in Topic:
        anchor = topic.value.lower().replace(",", "").replace(" ", "-")
        links = ", ".join(f"[`{code}`](#{code})" for code in _codes_of(topic))
        rows.append(f"| [{topic.value}](#{anchor}) | {links} |")
    return "\n".join(rows)


def _section(code: str) -> str:
    return f"### `{code}`\n\n{inspect.getdoc(module_of(code))}"


def _codes_of(topic: Topic) -> list[str]:
    return [code for code, rule in rules().items() if rule.topic is topic]


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
