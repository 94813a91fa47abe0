"""A page for each finding code, from the docstring of its rule, and an index of them."""

import inspect
from collections.abc import Iterator
from pathlib import Path

from utilcallbacks.rules.core.registry import module_of, rules
from utilcallbacks.rules.core.rule import Rule, Topic

from . import markdown

# A docstring ends with this section if an ignore comment works for its code.
SILENCING = "## How to silence it"
_INDEX_TEMPLATE = Path(__file__).with_name("findings_index.md")


def pages() -> dict[str, str]:
    """The text of each page, by its file name."""
    return {"index.md": _index()} | {f"{code}.md": _page(rule) for code, rule in rules().items()}


def _index() -> str:
    template = _INDEX_TEMPLATE.read_text(encoding="utf-8").strip()
    text = template.replace("<!-- tables of codes -->", "\n\n".join(_tables()))
    return markdown.page(f"tools/docs/{_INDEX_TEMPLATE.name} and the rules", [text])


def _tables() -> Iterator[str]:
    for topic in Topic:
        codes = (code for code, rule in rules().items() if rule.topic is topic)
        rows = ([f"[`{code}`]({code}.md)", markdown.summary(_docstring(code))] for code in codes)
        yield f"## {topic.value}"
        yield markdown.table(["Code", "What it means"], rows)


def _page(rule: Rule) -> str:
    text, _, by_comment = _docstring(rule.code).partition(SILENCING)
    by_option = markdown.python(f'monitor = GPUMonitor(ignore=["{rule.code}"])')
    when = "it is reported, even as info" if rule.fails_as_info else "it is a warning"
    blocks = [
        f"# `{rule.code}`",
        text.strip(),
        SILENCING,
        by_comment.strip(),
        "To drop this finding for the whole run, pass its code to the monitor:",
        by_option,
        f'`fail_on=["{rule.code}"]` does the opposite, and stops the run when {when}.',
        "See [all findings](index.md) for what the cost and the severity mean.",
    ]
    source = module_of(rule.code).__name__.replace(".", "/")
    return markdown.page(f"{source}.py", filter(None, blocks))


def _docstring(code: str) -> str:
    return inspect.getdoc(module_of(code)) or ""
