"""Describes how a fit ended."""

import re

from ..engines.base import Engine
from ..records.base import Site
from ..records.events import End, OutOfMemory
from ..runtime.sites import Sources
from .memory import MemoryCollector

_REQUEST = re.compile(r"(?i)(?:tried|trying) to allocate ([\d.]+) ?([KMGT]?)i?B")
_POWERS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


class UnknownError(Exception):
    """Stands for an error that ended a fit without passing through any of our hooks."""


def end_entry(end_s: float, error: BaseException | None, out_of_memory: OutOfMemory | None) -> End:
    """The record's last entry."""
    if error is None:
        return End(end_s, "finished")
    interrupted = isinstance(error, KeyboardInterrupt | SystemExit)
    is_bare = type(error) is Exception and not error.args
    name = "an error" if is_bare or isinstance(error, UnknownError) else type(error).__name__
    return End(end_s, "interrupted" if interrupted else "failed", name, out_of_memory)


def read_out_of_memory(
    engine: Engine, memory: MemoryCollector, sources: Sources, error: BaseException
) -> OutOfMemory | None:
    """The allocator, the request and the user's line, if `error` says that memory ran out."""
    if not engine.is_out_of_memory(error):
        return None
    request = _REQUEST.search(str(error))
    requested = int(float(request[1]) * 1024 ** _POWERS[request[2].upper()]) if request else None
    memory.fold()
    return OutOfMemory(memory.latest, requested, _innermost_own_line(error, sources))


def _innermost_own_line(error: BaseException, sources: Sources) -> Site | None:
    site = None
    traceback = error.__traceback__
    while traceback:
        code = traceback.tb_frame.f_code
        if sources.library(code.co_filename) is None:
            site = sources.site(code.co_filename, traceback.tb_lineno, code.co_name)
        traceback = traceback.tb_next
    return site
