"""The API reference: a page for each public module, with every name in its `__all__`.

Griffe reads the source without importing it, so no framework has to be installed.
"""

from collections.abc import Iterator
from pathlib import Path

import griffe

from . import markdown

# The module of each page, by the page's file name.
MODULES = {
    "lightning.md": "utilcallbacks.lightning",
    "keras.md": "utilcallbacks.keras",
    "transformers.md": "utilcallbacks.transformers",
    "torch.md": "utilcallbacks.torch",
    "utilcallbacks.md": "utilcallbacks",
    "html.md": "utilcallbacks.reports.html",
}
_ROOT = Path(__file__).parents[2]
_MAX_LINE_LENGTH = 100


def pages() -> dict[str, str]:
    """The text of each page, by its file name."""
    loader = griffe.GriffeLoader(
        search_paths=[_ROOT], docstring_parser="google", allow_inspection=False
    )
    loader.load("utilcallbacks")
    modules = {name: loader.modules_collection[path] for name, path in MODULES.items()}
    return {"index.md": _index(modules)} | {name: _page(one) for name, one in modules.items()}


def _index(modules: dict[str, griffe.Module]) -> str:
    rows = [
        [f"[`{module.path}.{one.name}`]({name}#{one.name.lower()})", markdown.summary(_text(one))]
        for name, module in modules.items()
        for one in _exports(module)
    ]
    blocks = [
        "# API reference",
        "Import the monitor for your framework. Each one lists its options and its metrics.",
        markdown.table(["Name", "What it is"], rows),
    ]
    return markdown.page("the package's docstrings", blocks)


def _page(module: griffe.Module) -> str:
    blocks = [f"# `{module.path}`", _text(module)]
    for one in _exports(module):
        blocks += _entry(f"## `{one.name}`", one)
        for member in _members(one) if isinstance(one, griffe.Class) else ():
            blocks += _entry(f"### `{one.name}.{member.name}`", member)
    return markdown.page(f"the docstrings of {module.path}", blocks)


def _entry(heading: str, one: griffe.Object) -> Iterator[str]:
    yield heading
    if signature := _signature(one):
        yield markdown.python(signature)
    yield from _sections(one)


def _exports(module: griffe.Module) -> list[griffe.Object]:
    """The module's public classes and functions, in the order of its `__all__`."""
    members = (module[str(name)] for name in module.exports or ())
    found = (member.final_target if member.is_alias else member for member in members)
    return [one for one in found if one.is_class or one.is_function]


def _members(cls: griffe.Class) -> list[griffe.Object]:
    """The documented methods and properties, also inherited ones, less the framework's hooks."""
    attributes = {
        attribute.name
        for section in _parsed(cls)
        if isinstance(section, griffe.DocstringSectionAttributes)
        for attribute in section.value
    }
    members = {
        name: member
        for base in reversed([cls, *cls.mro()])
        for name, member in base.members.items()
        if isinstance(member, griffe.Object) and member.docstring
        if not name.startswith(("_", "on_")) and name not in attributes
    }
    return list(members.values())


def _signature(one: griffe.Object) -> str | None:
    """How a function, a property or a class that users construct is used."""
    if isinstance(one, griffe.Attribute):
        return f"{one.name}: {one.annotation}"
    if isinstance(one, griffe.Function):
        return _call(f"def {one.name}", one, f" -> {one.returns}: ...")
    if any(isinstance(section, griffe.DocstringSectionParameters) for section in _parsed(one)):
        constructor = _call("    def __init__", one["__init__"], " -> None: ...")
        return f"class {one.name}:\n{constructor}"
    return None


def _call(start: str, function: griffe.Function, end: str) -> str:
    """The function's head, on one line if it fits, or else with a line for each parameter."""
    parts: list[str] = []
    for parameter in function.parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in parts:
            parts.append("*")
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = f" = {parameter.default}" if parameter.default else ""
        parts.append(f"{parameter.name}{annotation}{default}".replace("'", '"'))
    line = f"{start}({', '.join(parts)}){end}"
    if len(line) <= _MAX_LINE_LENGTH:
        return line
    indent = start.removesuffix(start.lstrip())
    return "\n".join([f"{start}(", *(f"{indent}    {part}," for part in parts), f"{indent}){end}"])


def _sections(one: griffe.Object) -> Iterator[str]:
    """The docstring as Markdown. Its prose is Markdown already."""
    for section in _parsed(one):
        match section:
            case griffe.DocstringSectionText():
                yield section.value
            case griffe.DocstringSectionAdmonition():
                yield f"**{section.title}**\n\n{section.value.contents}"
            case griffe.DocstringSectionParameters():
                yield _list("Parameters", [(f"`{p.name}`", p.description) for p in section.value])
            case griffe.DocstringSectionAttributes():
                yield _list("Attributes", [(_typed(a), a.description) for a in section.value])
            case griffe.DocstringSectionRaises():
                yield _list("Raises", [(f"`{e.annotation}`", e.description) for e in section.value])
            case griffe.DocstringSectionReturns():
                yield "**Returns**\n\n" + "\n".join(part.description for part in section.value)
            case _:
                raise ValueError(f"{one.path} has an unsupported section: {section.kind.value}.")


def _typed(attribute: griffe.DocstringAttribute) -> str:
    annotation = f" (`{attribute.annotation}`)" if attribute.annotation else ""
    return f"`{attribute.name}`{annotation}"


def _list(title: str, items: list[tuple[str, str]]) -> str:
    lines = (f"- {name}: {text}".replace("\n", "\n  ") for name, text in items)
    return f"**{title}**\n\n" + "\n".join(lines)


def _parsed(one: griffe.Object) -> list[griffe.DocstringSection]:
    return one.docstring.parsed if one.docstring else []


def _text(one: griffe.Object) -> str:
    return one.docstring.value if one.docstring else ""
