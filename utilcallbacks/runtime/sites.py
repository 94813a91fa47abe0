"""Whose code a frame runs, and the user's line with its text."""

import ast
import linecache
import os
import re
import sys
import sysconfig
from types import FrameType

from ..records.base import Site
from ..records.masking import mask_code
from .offsets import Position, line_at, position
from .patches import function_behind

__all__ = ["FRAMEWORKS", "GENERATED", "STDLIB", "Position", "Sources", "line_at", "position"]

# Packages whose code is the machinery of training, never the user's, wherever it is installed.
FRAMEWORKS = frozenset(
    {
        "utilcallbacks",
        "torch",
        "lightning",
        "pytorch_lightning",
        "lightning_fabric",
        "lightning_utilities",
        "keras",
        "tf_keras",
        "tensorflow",
        "jax",
        "jaxlib",
    }
)
STDLIB = "python"
GENERATED = "generated"

_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]([^/\\.]+)")
_GENERATED = re.compile(r"torchinductor|__autograph_generated|[/\\]triton[/\\]|[/\\]\.triton")
_TYPED_IN = ("<string>", "<stdin>", "<ipython-input", "<python-input", "<console>")
_IGNORE = re.compile(r"#\s*utilcallbacks:\s*ignore(?:\[([^\]]*)\])?")
_LONGEST_TEXT = 200


class Sources:
    """Tells the user's files from libraries'. The package that defines `models` is the user's."""

    def __init__(self, *models: object) -> None:
        self._own = {type(model).__module__.partition(".")[0] for model in models} - FRAMEWORKS
        self._own -= {"transformers", "torchvision", "timm", "keras_hub", "diffusers"}
        self._libraries: dict[str, str | None] = {}
        self._sites: dict[tuple[str, int], Site] = {}
        self._ignored: dict[str, tuple[list[str], dict[int, tuple[str, ...]]]] = {}

    def library(self, filename: str) -> str | None:
        """The package that a file belongs to, or None for the user's own."""
        if filename not in self._libraries:
            package = _package(filename)
            self._libraries[filename] = None if package in self._own else package
        return self._libraries[filename]

    def user_frame(self, frame: FrameType | None) -> FrameType | None:
        """The innermost frame of the user's, from `frame` outwards."""
        while frame is not None and self.library(frame.f_code.co_filename) is not None:
            frame = frame.f_back
        return frame

    def site(self, filename: str, line: int, function: str = "") -> Site:
        """A line, with its masked text and the codes that a comment on its statement ignores."""
        if (filename, line) not in self._sites:
            text = mask_code(linecache.getline(filename, line).strip())[:_LONGEST_TEXT]
            site = Site(
                _shown_name(filename), line, function, text, self._ignored_at(filename, line)
            )
            self._sites[filename, line] = site
        return self._sites[filename, line]

    def site_of(self, frame: FrameType | None) -> Site | None:
        """The user's innermost line, from `frame` outwards."""
        frame = self.user_frame(frame)
        if frame is None:
            return None
        code = frame.f_code
        return self.site(code.co_filename, line_at(code, frame.f_lasti), code.co_name)

    def definition(self, function: object) -> Site | None:
        """The first line of a function, if it is the user's."""
        plain = function_behind(function)
        code = plain.__code__ if plain else None
        if code is None or self.library(code.co_filename) is not None:
            return None
        return self.site(code.co_filename, code.co_firstlineno, code.co_name)

    def _ignored_at(self, filename: str, line: int) -> tuple[str, ...]:
        """A file is searched once, unless `linecache` has read it again."""
        lines = linecache.getlines(filename)
        if filename not in self._ignored or self._ignored[filename][0] is not lines:
            self._ignored[filename] = lines, _ignored_by_line(lines)
        return self._ignored[filename][1].get(line, ())


def _package(filename: str) -> str | None:
    if filename.startswith("<"):
        return None if filename.startswith(_TYPED_IN) else GENERATED
    if installed := _INSTALLED.findall(filename):
        return str(installed[-1])
    if _GENERATED.search(filename):
        return GENERATED
    for name in FRAMEWORKS:  # run from a checkout
        for root in getattr(sys.modules.get(name), "__path__", ()):
            if filename.startswith(root + os.sep):
                return name
    return STDLIB if filename.startswith(sysconfig.get_paths()["stdlib"] + os.sep) else None


def _shown_name(filename: str) -> str:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    cells = getattr(getattr(shell, "compile", None), "_filename_map", {})
    if filename in cells:
        return f"Cell In[{cells[filename]}]"
    if cell := re.match(r"<ipython-input-(\d+)-", filename):
        return f"Cell In[{cell[1]}]"
    return filename if filename.startswith("<") else os.path.abspath(filename)


def _ignored_by_line(lines: list[str]) -> dict[int, tuple[str, ...]]:
    """A comment holds for all the lines of its statement."""
    own = {
        number: tuple(code.strip() for code in (found[1] or "*").split(","))
        for number, found in enumerate(map(_IGNORE.search, lines), 1)
        if found
    }
    by_line = dict(own)
    for first, last in _statements("".join(lines)) if own else ():
        span = range(first, last + 1)
        if codes := tuple(code for number in span for code in own.get(number, ())):
            by_line.update(dict.fromkeys(span, codes))
    return by_line


def _statements(source: str) -> list[tuple[int, int]]:
    """The first and last line of each statement that has no body."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a cell with magics, or a file edited since
        return []
    return [
        (node.lineno, node.end_lineno or node.lineno)
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and not hasattr(node, "body") and not hasattr(node, "cases")
    ]
