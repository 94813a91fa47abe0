"""Is training on the GPU, and why is it slow?

The monitors are in `utilcallbacks.lightning`, `utilcallbacks.keras`, `utilcallbacks.transformers`
and `utilcallbacks.torch`. This module has what they report, and `load` to read a recorded run.
Importing it imports no framework.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._version import __version__
from .records.errors import RecordError
from .records.findings import EpochReport, Finding, FindingError, RankReport, Verdict

if TYPE_CHECKING:
    from .reports.loading import load
    from .reports.report import RunReport

__all__ = [
    "EpochReport",
    "Finding",
    "FindingError",
    "RankReport",
    "RecordError",
    "RunReport",
    "Verdict",
    "__version__",
    "load",
]

# These import all the rules, which a process that trains nothing has no use for.
_ON_FIRST_USE = {"load": "loading", "RunReport": "report"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".reports.{_ON_FIRST_USE[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
