"""Decides what the user has asked not to be told, by the `ignore` option or by a comment.

Both name finding codes, and both drop those codes and no others. The option holds for the whole
run. A `# utilcallbacks: ignore[...]` comment holds for the lines of one statement.
"""

import difflib
from collections.abc import Collection, Iterable

from ..records.base import Site
from ..records.findings import Finding
from .run import Run

_EVERY_CODE = "*"  # stands for a comment with no brackets


def is_ignored_at(code: str, *sites: Site | None) -> bool:
    """Whether a comment on any of these lines drops the findings of this code."""
    return any(site and (code in site.ignored or _EVERY_CODE in site.ignored) for site in sites)


def is_ignored(code: str, run: Run, *sites: Site | None) -> bool:
    """Whether the option, or a comment on any of these lines, drops the findings of this code."""
    return code in run.start.ignore or is_ignored_at(code, *sites)


def without_ignored(run: Run, findings: Iterable[Finding]) -> list[Finding]:
    """The findings whose codes the option does not name."""
    return [finding for finding in findings if not is_ignored(finding.code, run)]


def unknown_code_notes(comments: Iterable[Site], valid: Collection[str]) -> list[str]:
    """A line for the log about each code in these comments that is not one of `valid`."""
    notes = []
    for comment in comments:
        for code in dict.fromkeys(comment.ignored):
            if code and code != _EVERY_CODE and code not in valid:
                (nearest,) = difflib.get_close_matches(code, valid, n=1, cutoff=0)
                notes.append(
                    f"{comment}: the ignore comment has the unknown code {code!r}, which drops "
                    f"nothing. Did you mean {nearest!r}?"
                )
    return notes
