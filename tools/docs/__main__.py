"""Writes the generated pages of the manual: `python -m tools.docs`."""

from pathlib import Path

from . import api, findings

DOCS = Path(__file__).parents[2] / "docs"


def generated() -> dict[str, dict[str, str]]:
    """The text of each page by its file name, for each generated folder of docs/."""
    return {"findings": findings.pages(), "api": api.pages()}


def write(docs: Path) -> None:
    """Replaces the pages in the generated folders, and removes those that have no source."""
    for name, pages in generated().items():
        folder = docs / name
        folder.mkdir(exist_ok=True)
        for old in folder.glob("*.md"):
            if old.name not in pages:
                old.unlink()
        for file_name, text in pages.items():
            (folder / file_name).write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    write(DOCS)
