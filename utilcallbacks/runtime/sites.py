"""Finds the user's own line of code among a stack's frames, and describes it as a `Site`."""

import linecache
import sys
import traceback
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

from ..records.base import Site
from ..records.masking import mask_code
from .file_names import FRAMEWORKS, GENERATED, package_of, shown_name
from .ignore_comments import find_comments, ignored_by_line
from .offsets import line_at
from .patches import function_behind

# Packages of ready-made models and wrappers, whose code is not the user's though it is the model's.
_MODEL_LIBRARIES = frozenset(
    {"transformers", "torchvision", "timm", "keras_hub", "diffusers"}
    | {"accelerate", "deepspeed", "peft", "sentence_transformers", "trl"}
)
# The file of a script that `python -c` or `exec` runs, and of the methods that libraries generate.
_STRING = "<string>"
# A process that is not forked from its parent is started with `python -c` too, and imports these.
_PROCESS_STARTERS = frozenset({"multiprocessing.spawn", "multiprocessing.forkserver"})
_MAX_TEXT_LENGTH = 200
_MAX_DECORATORS = 10


class _Ignores(NamedTuple):
    """What the ignore comments of one file say."""

    lines: list[str]  # the text that they were found in
    comments: tuple[Site, ...]
    by_line: dict[int, tuple[str, ...]]


class Sources:
    """Tells the user's files from libraries'. The package that defines `models` is the user's.

    Any thread may use it. Its only state is caches, whose entries any thread would compute alike.
    """

    def __init__(self, *models: object) -> None:
        packages = {type(model).__module__.partition(".")[0] for model in models}
        self._own = packages - FRAMEWORKS - _MODEL_LIBRARIES
        self._libraries: dict[str, str | None] = {}
        self._sites: dict[tuple[str, int], Site] = {}
        self._ignores: dict[str, _Ignores] = {}
        if self._is_called_from_string() or any(map(_is_defined_in_string, models)):
            self._libraries[_STRING] = None

    def library(self, filename: str) -> str | None:
        """The package that a file belongs to, or None for the user's own."""
        if filename not in self._libraries:
            package = package_of(filename)
            self._libraries[filename] = None if package in self._own else package
        return self._libraries[filename]

    def library_of(self, code: CodeType) -> str | None:
        """Like `library`, but it also tells generated methods from a `python -c` script's own."""
        return GENERATED if _is_generated_method(code) else self.library(code.co_filename)

    def user_frame(self, frame: FrameType | None) -> FrameType | None:
        """The innermost frame of the user's, from `frame` outwards."""
        while frame is not None and self.library_of(frame.f_code) is not None:
            frame = frame.f_back
        return frame

    def site(self, filename: str, line: int, function: str = "") -> Site:
        """A line, with its masked text and the codes that a comment on its statement ignores."""
        if (filename, line) not in self._sites:
            text = mask_code(linecache.getline(filename, line).strip())[:_MAX_TEXT_LENGTH]
            ignored = self._ignores_of(filename).by_line.get(line, ())
            self._sites[filename, line] = Site(shown_name(filename), line, function, text, ignored)
        return self._sites[filename, line]

    def site_of(self, frame: FrameType | None) -> Site | None:
        """The user's innermost line, from `frame` outwards."""
        frame = self.user_frame(frame)
        if frame is None:
            return None
        code = frame.f_code
        return self.site(code.co_filename, line_at(code, frame.f_lasti), code.co_name)

    def definition(self, function: object) -> Site | None:
        """The `def` line of a function, if it is the user's. Decorators are looked through."""
        codes = [plain.__code__ for plain in _with_wrapped(function)]
        code = next((code for code in reversed(codes) if self.library_of(code) is None), None)
        return self.site(code.co_filename, _def_line(code), code.co_name) if code else None

    def ignore_comments(self) -> list[Site]:
        """The ignore comments in the files that have been read so far, each at its own line."""
        files = self._ignores.copy()  # another thread may add one
        return [comment for ignores in files.values() for comment in ignores.comments]

    def _is_called_from_string(self) -> bool:
        """Whether the nearest caller that is in no library is a script without a file."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            code = frame.f_code
            if code.co_filename == _STRING and not _is_generated_method(code):
                return _PROCESS_STARTERS.isdisjoint(code.co_names)
            if self.library_of(code) is None:
                break
        return False

    def _ignores_of(self, filename: str) -> _Ignores:
        """A file's ignore comments. It is searched once, unless `linecache` has read it again."""
        lines = linecache.getlines(filename)
        if filename not in self._ignores or self._ignores[filename].lines is not lines:
            comments = find_comments(lines)
            sites = tuple(
                Site(shown_name(filename), line, ignored=codes) for line, codes in comments.items()
            )
            self._ignores[filename] = _Ignores(lines, sites, ignored_by_line(lines, comments))
        return self._ignores[filename]


def innermost_code(function: object) -> CodeType | None:
    """The code of a function itself, below any decorators."""
    chain = _with_wrapped(function)
    return chain[-1].__code__ if chain else None


def _with_wrapped(function: object) -> list[FunctionType]:
    """A function, and then those that it wraps by `functools.wraps`."""
    chain: list[FunctionType] = []
    while (plain := function_behind(function)) and len(chain) < _MAX_DECORATORS:
        chain.append(plain)
        function = vars(plain).get("__wrapped__")
    return chain


def _def_line(code: CodeType) -> int:
    """A function's code begins at its first decorator, which says nothing of what it is."""
    first = code.co_firstlineno
    lines = enumerate(linecache.getlines(code.co_filename)[first - 1 :], first)
    header = f"def {code.co_name}"
    return next((number for number, line in lines if header in line), first)


def _is_defined_in_string(model: object) -> bool:
    """Special methods do not tell, since `dataclass` writes those."""
    methods = filter(None, map(function_behind, vars(type(model)).values()))
    codes = (method.__code__ for method in methods)
    return any(code.co_filename == _STRING and not code.co_name.startswith("__") for code in codes)


def _is_generated_method(code: CodeType) -> bool:
    """Whether `dataclass` or `namedtuple` wrote it. Python 3.10 shows only the latter."""
    if code.co_filename != _STRING:
        return False
    return "_tuple_new" in code.co_names or "__create_fn__" in getattr(code, "co_qualname", "")
