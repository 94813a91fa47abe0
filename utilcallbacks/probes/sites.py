"""Whose code a frame runs, and the user's line with its text."""

import ast
import functools
import itertools
import linecache
import os
import re
import sys
import sysconfig
from types import CodeType, FrameType

from ..records.base import Site
from ..records.masking import mask_code

# One call in the source: file, line, and columns (before Python 3.11, its bytecode offset).
Position = tuple[object, ...]

# Packages whose code is the machinery of training, never the user's, wherever it is installed.
FRAMEWORKS = frozenset({
    "utilcallbacks", "torch", "lightning", "pytorch_lightning", "lightning_fabric",
    "lightning_utilities", "keras", "tf_keras", "tensorflow", "jax", "jaxlib",
})  # fmt: skip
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
            site = Site(_shown_name(filename), line, function, text, _ignored(filename, line))
            self._sites[filename, line] = site
        return self._sites[filename, line]

    def site_of(self, frame: FrameType | None) -> Site | None:
        """The user's innermost line, from `frame` outwards."""
        frame = self.user_frame(frame)
        if frame is None:
            return None
        code = frame.f_code
        return self.site(code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name)

    def definition(self, function: object) -> Site | None:
        """The first line of a function, if it is the user's."""
        code = getattr(function, "__code__", None)
        if code is None or self.library(code.co_filename) is not None:
            return None
        return self.site(code.co_filename, code.co_firstlineno, code.co_name)


def position(code: CodeType, offset: int) -> Position:
    """Name the call at a frame's `f_lasti`. Offsets shift as Python specializes; columns do not."""
    if sys.version_info >= (3, 11):
        span = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None), ())
        return (code.co_filename, *span)
    return (code.co_filename, code.co_firstlineno, offset)


def line_at(code: CodeType, offset: int) -> int:
    """A frame's `f_lineno`, from its `f_lasti`, which is quicker to read."""
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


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


def _ignored(filename: str, line: int) -> tuple[str, ...]:
    lines = linecache.getlines(filename)
    source = "".join(lines)
    if "utilcallbacks:" not in source:
        return ()
    spans = (span for span in _statements(source) if span[0] <= line <= span[1])
    first, last = next(spans, (line, line))
    comments = filter(None, map(_IGNORE.search, lines[first - 1 : last]))
    return tuple(code.strip() for found in comments for code in (found[1] or "*").split(","))


@functools.lru_cache(maxsize=8)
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
