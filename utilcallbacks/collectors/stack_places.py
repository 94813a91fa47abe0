"""What a thread is doing, from its stack."""

import functools
from itertools import starmap
from types import CodeType
from typing import NamedTuple

from msgspec.structs import replace

from ..engines.base import Tracer
from ..records.base import Site
from ..records.timing import Activity
from ..runtime.sites import FRAMEWORKS, GENERATED, STDLIB, Position, Sources, line_at, position
from ..runtime.threads import frames_of, other_threads

_MAX_SITES = 6
_MAX_KNOWN = 20_000
_OURS = __name__.partition(".")[0]
_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")
# Code that rightly keeps a step from finishing for minutes.
_COMPILERS = (
    "/_dynamo/",
    "/_inductor/",
    "/triton/",
    "/autograph/",
    "/jax/_src/compiler",
    "/jax/_src/interpreters/",
    "/framework/func_graph",
)
_SAVERS = (
    "/torch/serialization",
    "/distributed/checkpoint/",
    "/saving/",
    "/safetensors/",
    "/orbax/",
    "/python/checkpoint/",
)
_LOGGERS = (
    "/utils/tensorboard/",
    "/tensorboardX/",
    "/tensorboard/",
    "/wandb/",
    "/mlflow/",
    "/comet_ml/",
    "/neptune/",
    "/clearml/",
    "/aim/",
)

Place = tuple[Activity, tuple[Site, ...], str | None]
Snapshot = list[tuple[CodeType, int]]  # each frame's code and offset, innermost first
_OF_A_FRAME = ("f_code", "f_lasti")


class _Frame(NamedTuple):
    """What never changes about one offset in some code."""

    code: CodeType  # holding it keeps its id taken
    call: Position
    library: str | None
    chore: Activity | None
    site: Site | None  # if the code is the user's, and no comprehension


class Stacks:
    """Reads the training thread's stack from another thread."""

    def __init__(self, thread: int, sources: Sources, tracer: Tracer) -> None:
        self._thread = thread
        self._sources = sources
        self._tracer = tracer
        self._known: dict[tuple[int, int], _Frame] = {}

    @property
    def knows_of_syncs(self) -> bool:
        return bool(self._tracer.syncs)

    def snapshot(self) -> Snapshot:
        stack = frames_of(self._thread, *_OF_A_FRAME)
        if stack and stack[0][0].co_name == "_engine_run_backward":
            # torch runs a device's backward, custom functions included, on a thread of its own.
            others = (frames_of(thread, *_OF_A_FRAME) for thread in other_threads())
            return next(filter(_is_custom_backward, others), stack)
        return stack

    def place(self, stack: Snapshot) -> Place:
        """The activity, the user's innermost lines within the fit, and the library they called."""
        activity: Activity | None = None
        called: str | None = None
        sites: list[Site] = []
        for code, offset in stack:
            _, call, library, chore, site = self._frame(code, offset)
            if library in FRAMEWORKS and code.co_name == "fit":
                break
            if chore:
                activity = chore
                sites = []  # whatever it calls, the user's file object too
            elif activity is None or (activity in ("code", "framework") and len(sites) < 3):
                activity = self._call(code, call, library) or activity or _by_owner(library)
            if library is not None:
                called = called if sites or library == _OURS else library
            elif site and len(sites) < _MAX_SITES:
                sites.append(site)
        return activity or "framework", tuple(sites), called

    def whereabouts(self) -> tuple[Site | None, str | None, bool]:
        """The user's line, the function it is in, and whether that is compiling or saving."""
        stack = self.snapshot()
        own = (frame for frame in stack if self._sources.library(frame[0].co_filename) is None)
        site = next(starmap(self._site, own), None)
        files = [code.co_filename.replace("\\", "/") for code, _ in stack]
        # Dynamo's own wrapper is on the stack of every compiled step.
        patient = any(
            part in name and not name.endswith("eval_frame.py")
            for name in files[:40]
            for part in _COMPILERS + _SAVERS
        )
        library = self._sources.library(stack[0][0].co_filename) if stack else None
        return site, library and f"{library}'s {stack[0][0].co_name}", patient

    def _frame(self, code: CodeType, offset: int) -> _Frame:
        key = (id(code), offset)  # hashing a code object is slow
        if known := self._known.get(key):
            return known
        if len(self._known) > _MAX_KNOWN:
            self._known.clear()
        filename = code.co_filename
        chore = None
        site = None
        if library := self._sources.library(filename):
            chore = _chore(filename, code.co_name)
        elif code.co_name not in _COMPREHENSIONS:
            # A lambda shares its line with the function around it.
            site = replace(self._site(code, offset), function=code.co_name)
        known = self._known[key] = _Frame(code, position(code, offset), library, chore, site)
        return known

    def _site(self, code: CodeType, offset: int) -> Site:
        return self._sources.site(code.co_filename, line_at(code, offset), code.co_name)

    def _call(self, code: CodeType, call: Position, library: str | None) -> Activity | None:
        if library == "torch" and code.co_name in ("empty_cache", "synchronize"):
            return "empty-cache" if code.co_name == "empty_cache" else "explicit-sync"
        if call in self._tracer.syncs:
            return "sync"
        return "launch" if call in self._tracer.launches else None


@functools.cache
def _by_owner(library: str | None) -> Activity | None:
    """The standard library and generated code work for whoever called them."""
    if library in (STDLIB, GENERATED):
        return None
    return "framework" if library in FRAMEWORKS else "code"


@functools.lru_cache(maxsize=4096)
def _chore(filename: str, function: str) -> Activity | None:
    """What a library's function does, if that is to save or to log."""
    filename = filename.replace("\\", "/")
    if function.startswith("save") and any(part in filename for part in _SAVERS):
        return "saving"
    return "logging" if any(part in filename for part in _LOGGERS) else None


def _is_custom_backward(stack: Snapshot) -> bool:
    filename = stack[-1][0].co_filename if stack else ""
    return filename.replace("\\", "/").endswith("torch/autograd/function.py")
